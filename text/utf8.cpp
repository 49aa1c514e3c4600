#include "text/utf8.hpp"

#include <cstdint>
#include <cstring>

namespace dynamo {
namespace {

constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

struct sequence {
  std::size_t good_bytes;    // How many bytes are there and could belong to one character.
  std::size_t needed_bytes;  // The length that the first byte announces.
};

/// Follows the table of well-formed byte sequences in section 3.9 of the Unicode standard.
sequence inspect(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  if (lead < 0x80)
    return {1, 1};
  if (lead < 0xC2 || lead > 0xF4)
    return {0, 1};
  // The range of the second byte rules out overlong forms, surrogates and code points past U+10FFFF.
  unsigned low = 0x80;
  unsigned high = 0xBF;
  if (lead == 0xE0)
    low = 0xA0;
  else if (lead == 0xED)
    high = 0x9F;
  else if (lead == 0xF0)
    low = 0x90;
  else if (lead == 0xF4)
    high = 0x8F;
  sequence found{1, utf8_length(bytes.front())};
  for (; found.good_bytes < found.needed_bytes && found.good_bytes < bytes.size(); ++found.good_bytes) {
    const auto next = static_cast<unsigned char>(bytes[found.good_bytes]);
    if (next < low || next > high)
      break;
    low = 0x80;
    high = 0xBF;
  }
  return found;
}

bool starts_with_ascii_word(std::string_view bytes) {
  std::uint64_t word = 0;
  if (bytes.size() < sizeof word)
    return false;
  std::memcpy(&word, bytes.data(), sizeof word);
  return (word & 0x8080808080808080U) == 0;
}

/// Appends the repaired text, and returns the unfinished character at the end of `bytes`, if there is one.
std::string_view append_repaired(std::string_view bytes, std::string& out) {
  while (true) {
    const auto valid = valid_utf8_prefix(bytes);
    out += bytes.substr(0, valid);
    bytes.remove_prefix(valid);
    if (bytes.empty())
      return bytes;
    const auto good_bytes = inspect(bytes).good_bytes;
    if (good_bytes == bytes.size())
      return bytes;
    out += replacement_character;
    bytes.remove_prefix(good_bytes == 0 ? 1 : good_bytes);
  }
}

}  // namespace

std::size_t valid_utf8_prefix(std::string_view bytes) {
  auto rest = bytes;
  while (!rest.empty()) {
    if (starts_with_ascii_word(rest))
      rest.remove_prefix(sizeof(std::uint64_t));
    else if (const auto next = inspect(rest); next.good_bytes == next.needed_bytes)
      rest.remove_prefix(next.good_bytes);
    else
      break;
  }
  return bytes.size() - rest.size();
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  if (!append_repaired(bytes, text).empty())
    text += replacement_character;
  return text;
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t max_bytes = 200;
  return "'" + repair_utf8(text.substr(0, max_bytes)) + (text.size() > max_bytes ? "...'" : "'");
}

std::string take_whole_characters(std::string& bytes) {
  std::string text;
  bytes.erase(0, bytes.size() - append_repaired(bytes, text).size());
  return text;
}

std::string_view last_character(std::string_view text) {
  auto start = text.size() - 1;
  while (start > 0 && is_utf8_continuation(text[start]))
    --start;
  return text.substr(start);
}

void append_utf8(char32_t code, std::string& out) {
  if (code < 0x80) {
    out += static_cast<char>(code);
    return;
  }
  const unsigned continuations = 1U + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  out += static_cast<char>((0xFF80U >> continuations) | (code >> (6 * continuations)));
  for (auto left = continuations; left > 0; --left)
    out += static_cast<char>(0x80U | ((code >> (6 * (left - 1))) & 0x3FU));
}

}  // namespace dynamo
