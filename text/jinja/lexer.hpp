#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.hpp"

namespace dynamo::jinja {

enum class token_kind {
  text,
  output_begin,
  output_end,
  block_begin,
  block_end,
  name,
  number,
  string,
  punctuation,
  end
};

struct token {
  token_kind type;
  int line;
  /// The content of a text or a string, and the spelling of anything else.
  std::string text;
  value number;
};

[[noreturn]] void fail_at(int line, std::string_view message);

/// Applies the rules for newlines and white space, with trim_blocks and lstrip_blocks on, and drops comments. The last
/// token is `end`.
std::vector<token> tokenize(std::string_view source);

}  // namespace dynamo::jinja
