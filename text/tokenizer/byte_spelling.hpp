#pragma once

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>

// The two ways in which a vocabulary, being JSON text, spells raw bytes.
namespace dynamo::tokenizing {

/// Byte-level BPE: the visible characters of Latin-1 stand for themselves, and the 68 other bytes for U+0100 onwards.
inline constexpr auto byte_level_characters = [] {
  std::array<char32_t, 256> characters{};
  char32_t substitute = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    characters[byte] = visible ? byte : substitute++;
  }
  return characters;
}();

inline std::optional<char> byte_of_character(char32_t code) {
  static constexpr auto bytes = [] {
    std::array<std::optional<char>, 0x100 + 68> table{};
    for (std::size_t byte = 0; byte < 256; ++byte)
      table[byte_level_characters[byte]] = std::optional{static_cast<char>(byte)};
    return table;
  }();
  return code < bytes.size() ? bytes[code] : std::nullopt;
}

/// Byte fallback: a token such as "<0x0A>".
inline std::string fallback_token(unsigned byte) {
  return fmt::format("<0x{:02X}>", byte);
}

inline std::optional<char> byte_of_fallback_token(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>'))
    return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5])
    return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace dynamo::tokenizing
