#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/units.hpp"
#include "media/fetcher.hpp"

namespace dynamo::media {
namespace {

constexpr std::int8_t not_a_digit = -1;

/// Of the standard alphabet and of the one for URLs.
constexpr auto base64_digits = [] {
  constexpr std::string_view shared = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
  std::array<std::int8_t, 256> digits{};
  digits.fill(not_a_digit);
  for (std::size_t i = 0; i < shared.size(); ++i)
    digits[shared[i]] = static_cast<std::int8_t>(i);
  digits['+'] = digits['-'] = 62;
  digits['/'] = digits['_'] = 63;
  return digits;
}();

absl::string_view trimmed(std::string_view text) {
  return absl::StripAsciiWhitespace({text.data(), text.size()});
}

/// Moves `at` past one byte, which may be written as %XX.
unsigned char next_byte(std::string_view text, std::size_t& at) {
  if (unsigned char byte = 0; text[at] == '%' && at + 3 <= text.size() &&
                              std::from_chars(&text[at + 1], &text[at + 1] + 2, byte, 16).ptr == &text[at + 1] + 2) {
    at += 3;
    return byte;
  }
  return text[at++];
}

/// These two stop once they have more than `max_bytes`.
std::string decode_percents(std::string_view text, std::uint64_t max_bytes) {
  std::string bytes;
  for (std::size_t at = 0; at < text.size() && bytes.size() <= max_bytes;)
    bytes += static_cast<char>(next_byte(text, at));
  return bytes;
}

/// Abseil's decoders each take one alphabet, no escapes and no limit, and do not say where the text goes wrong.
absl::StatusOr<std::string> decode_base64(std::string_view text, std::uint64_t max_bytes) {
  if (text.starts_with("b'"))
    return invalid("is a data URL that holds Python's b'...' in place of base64 text");
  std::string bytes(std::min<std::uint64_t>(text.size() / 4 * 3 + 2, max_bytes) + 1, '\0');
  char* out = bytes.data();
  const char* const end = out + bytes.size();
  unsigned pending = 0;
  int pending_bits = 0;
  bool padded = false;
  for (std::size_t at = 0; at < text.size() && out != end;) {
    const auto character = next_byte(text, at);
    if (const auto digit = base64_digits[character]; digit != not_a_digit && !padded) {
      pending = pending << 6 | digit;
      pending_bits += 6;
      if (pending_bits >= 8) {
        pending_bits -= 8;
        *out++ = static_cast<char>(pending >> pending_bits);
      }
    } else if (character == '=') {
      padded = true;
    } else if (!absl::ascii_isspace(character)) {
      return invalid("is a data URL whose base64 is not valid at character {}", at);
    }
  }
  if (pending_bits == 6)
    return invalid("is a data URL whose base64 is cut short");
  bytes.resize(out - bytes.data());
  return bytes;
}

}  // namespace

bool is_data_url(std::string_view url) {
  return absl::StartsWithIgnoreCase(trimmed(url), "data:");
}

absl::StatusOr<std::string> read_data_url(std::string_view url, std::uint64_t max_bytes) {
  const auto comma = url.find(',');
  if (!is_data_url(url) || comma == std::string_view::npos)
    return invalid("is not a data URL of the form data:image/png;base64,...");
  // The media type is often wrong, and the file says what it is.
  const auto text = url.substr(comma + 1);
  DYNAMO_ASSIGN_OR_RETURN(auto bytes, absl::EndsWithIgnoreCase(trimmed(url.substr(0, comma)), "base64")
                                          ? decode_base64(text, max_bytes)
                                          : decode_percents(text, max_bytes));
  if (bytes.size() > max_bytes)
    return invalid("is larger than the limit of {}", format_bytes(max_bytes));
  return bytes;
}

}  // namespace dynamo::media
