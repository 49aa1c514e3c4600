#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <string_view>

#include "base/status.hpp"

namespace dynamo::tokenizing {

/// No stage takes or makes a longer text, so positions fit 32 bits and a chain of replacements cannot fill the memory.
inline constexpr std::size_t max_text_bytes = std::size_t{512} << 20;

inline absl::Status text_too_long() {
  return invalid("the text is longer than the tokenizer's limit of {}MiB", max_text_bytes >> 20U);
}

/// Whether a byte begins a character that counts towards the lower bound on a text's tokens. The rare ASCII controls
/// do not, because some vocabularies, SmolLM2's for one, silently drop them.
inline bool begins_counted_character(char byte) {
  const auto value = static_cast<unsigned char>(byte);
  return (value >= 0x20 && value < 0x7F) || value >= 0xC0 || byte == '\t' || byte == '\n' || byte == '\r';
}

/// A part of the text, in valid UTF-8, on its way through the stages.
struct fragment {
  std::string_view text;
  /// Whether it begins where the caller's text began, which decides if Metaspace puts a space before it.
  bool starts_input = false;

  fragment slice(std::size_t begin, std::size_t end) const {
    return {text.substr(begin, end - begin), starts_input && begin == 0};
  }
};

/// Stages hand on each fragment as they find it, and stop at the first error. So an overlong prompt is refused without
/// being split to its end.
using fragment_sink = absl::FunctionRef<absl::Status(fragment)>;

}  // namespace dynamo::tokenizing
