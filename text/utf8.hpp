#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace dynamo {

/// The number of bytes at the start of `bytes` that are whole, well-formed characters.
std::size_t valid_utf8_prefix(std::string_view bytes);

inline bool is_utf8(std::string_view bytes) {
  return valid_utf8_prefix(bytes) == bytes.size();
}

/// `bytes` with U+FFFD for each ill-formed part, as Python's errors="replace" puts it.
std::string repair_utf8(std::string_view bytes);

/// Somebody's text in quotes for an error message, repaired, and cut short if it is long.
std::string excerpt(std::string_view text);

/// Removes and returns the repaired text of `bytes`, but for a last character that further bytes could complete.
std::string take_whole_characters(std::string& bytes);

inline bool is_utf8_continuation(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80;
}

/// The length of the character that begins with this byte.
inline std::size_t utf8_length(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return 1U + (byte >= 0xC0 ? 1 : 0) + (byte >= 0xE0 ? 1 : 0) + (byte >= 0xF0 ? 1 : 0);
}

void append_utf8(char32_t code, std::string& out);

// The rest take valid UTF-8 that is not empty.

inline std::string_view first_character(std::string_view text) {
  return text.substr(0, utf8_length(text.front()));
}

std::string_view last_character(std::string_view text);

/// Removes the first character and returns its code point.
inline char32_t take_code_point(std::string_view& text) {
  const auto length = utf8_length(text.front());
  char32_t code = static_cast<unsigned char>(text.front()) & (0xFFU >> length);
  for (std::size_t i = 1; i < length; ++i)
    code = (code << 6U) | (static_cast<unsigned char>(text[i]) & 0x3FU);
  text.remove_prefix(length);
  return code;
}

inline char32_t first_code_point(std::string_view text) {
  return take_code_point(text);
}

}  // namespace dynamo
