#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.hpp"
#include "text/reply/reply_parser.hpp"

namespace dynamo {

struct written_call {
  std::string name;
  /// A JSON object.
  std::string arguments;
};

/// The calls in `text`, which is one whole call or list of them with its markers. None unless all are good.
std::vector<written_call> read_calls(tool_format format, std::string_view text, const json& tools);

}  // namespace dynamo
