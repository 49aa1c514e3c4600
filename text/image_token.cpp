#include "text/image_token.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>

namespace dynamo {
namespace {

constexpr std::string_view word_joiner = "\u2060";

/// Before the first letter, where a pre-tokenizer would cut "<image>" or "<|image_pad|>" anyway.
std::size_t joint_of(std::string_view spelling) {
  DYNAMO_ASSERT(!spelling.empty());
  return static_cast<std::size_t>(std::find_if(spelling.begin() + 1, spelling.end(), absl::ascii_isalpha) -
                                  spelling.begin());
}

}  // namespace

image_token::image_token(std::string_view spelling)
    : spelling_{spelling}, joint_{joint_of(spelling)}, escaped_{std::string{spelling}.insert(joint_, word_joiner)} {}

std::string image_token::escape(std::string_view typed) const {
  std::string result;
  for (auto at = typed.find(spelling_); at != std::string_view::npos; at = typed.find(spelling_)) {
    (result += typed.substr(0, at)) += escaped_;
    typed.remove_prefix(at + spelling_.size());
  }
  result += typed;
  return result;
}

absl::StatusOr<std::vector<token_id>> image_token::encode(const tokenizer& vocabulary, std::string_view text,
                                                          std::size_t max_tokens) const {
  std::vector<token_id> tokens;
  while (true) {
    const auto at = text.find(escaped_);
    const bool is_last = at == std::string_view::npos;
    const auto piece = is_last ? text : text.substr(0, at + joint_);
    const auto room = max_tokens == tokenizer::no_limit ? max_tokens : max_tokens - tokens.size();
    DYNAMO_ASSIGN_OR_RETURN(const auto more, vocabulary.encode(piece, false, room));
    tokens.insert(tokens.end(), more.begin(), more.end());
    if (is_last)
      return tokens;
    text.remove_prefix(piece.size() + word_joiner.size());
  }
}

}  // namespace dynamo
