/// How a request's tools and response format bear on its sequences, and on the reading of their output.
#pragma once

#include <optional>
#include <string_view>

#include "actors/gateway/frontend/text_request.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

inline constexpr std::size_t max_tools_bytes = std::size_t{1} << 20U;

/// `detected`, but for what the graph has chosen.
reply_format format_for(const pb::Model& model, reply_format detected);

/// Checks the tools of a chat, and that the rules ask for none that it lacks. `tools` may be null.
absl::Status check_tools(const json* tools, const reply_rules& rules);

/// Gives `pattern` a grammar, if the reply needs one.
absl::Status constrain(const reply_rules& rules, const json* tools, const reply_format& format, std::string_view prompt,
                       pb::Sequence& pattern);

/// Nothing if the reply can only be content.
std::optional<reply_parser> parser_for(const reply_rules& rules, std::shared_ptr<const json> tools,
                                       const reply_format& format, std::string_view prompt);

}  // namespace dynamo
