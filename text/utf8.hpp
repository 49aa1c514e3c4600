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

/// Removes and returns the repaired text of `bytes`, but for a last character that further bytes could complete.
std::string take_whole_characters(std::string& bytes);

// The rest take valid UTF-8 that is not empty.

inline std::string_view first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  return text.substr(0, 1U + (lead >= 0xC0 ? 1 : 0) + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0));
}

std::string_view last_character(std::string_view text);

/// The code point of the first character.
char32_t code_point(std::string_view text);

void append_utf8(char32_t code, std::string& out);

}  // namespace dynamo
