#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.hpp"

namespace dynamo {

/// The special token that stands for a piece of an image. Its spelling is text like any other if a user has typed it.
class image_token {
public:
  explicit image_token(std::string_view spelling);

  /// Puts a word joiner, U+2060, into each spelling of the token.
  std::string escape(std::string_view typed) const;

  /// As `tokenizer::encode` with no special tokens added. An escaped spelling gives the ordinary tokens of what was
  /// typed.
  absl::StatusOr<std::vector<token_id>> encode(const tokenizer& vocabulary, std::string_view text,
                                               std::size_t max_tokens = tokenizer::no_limit) const;

private:
  std::string spelling_;
  std::size_t joint_;
  std::string escaped_;
};

}  // namespace dynamo
