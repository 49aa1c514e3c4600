#include "text/jinja/unicode.hpp"

#include <utf8proc.h>

#include <array>
#include <cstring>

#include "text/jinja/budget.hpp"
#include "text/utf8.hpp"

namespace dynamo::jinja {
namespace {

constexpr char32_t replacement_character = 0xFFFD;

utf8proc_category_t category(char32_t code_point) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code_point));
}

bool is_cased(char32_t code_point) {
  const auto found = category(code_point);
  return found == UTF8PROC_CATEGORY_LU || found == UTF8PROC_CATEGORY_LL || found == UTF8PROC_CATEGORY_LT;
}

bool is_line_break(char32_t c) {
  return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

void write_lower(text_builder& out, char32_t code_point, bool ends_word) {
  if (code_point == U'İ')
    out << "i\u0307";
  else if (code_point == U'Σ' && ends_word)
    out << "ς";
  else
    out << encode(utf8proc_tolower(static_cast<utf8proc_int32_t>(code_point)));
}

/// The letters whose capital is several letters, such as ß and ﬁ, are those that fold to several.
void write_capital(text_builder& out, char32_t code_point, bool as_title) {
  std::array<utf8proc_int32_t, 4> letters{static_cast<utf8proc_int32_t>(code_point)};
  utf8proc_ssize_t count = 1;
  if (category(code_point) == UTF8PROC_CATEGORY_LL || (category(code_point) == UTF8PROC_CATEGORY_LT && !as_title)) {
    auto folded = letters;
    count = utf8proc_decompose_char(letters[0], folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
    if (count > 1)
      letters = folded;
  }
  out << encode(as_title ? utf8proc_totitle(letters[0]) : utf8proc_toupper(letters[0]));
  for (utf8proc_ssize_t i = 1; i < count; ++i)
    out << encode(as_title ? letters[i] : utf8proc_toupper(letters[i]));
}

}  // namespace

std::string_view first_character(std::string_view text) {
  std::size_t size = 1;
  while (size < text.size() && is_utf8_continuation(text[size]))
    ++size;
  return text.substr(0, size);
}

std::string_view last_character(std::string_view text) {
  auto start = text.size() - 1;
  while (start > 0 && is_utf8_continuation(text[start]))
    --start;
  return text.substr(start);
}

std::string_view pop_character(std::string_view& text) {
  const auto character = first_character(text);
  budget::spend_on_bytes(character.size());
  text.remove_prefix(character.size());
  return character;
}

char32_t decode(std::string_view character) {
  utf8proc_int32_t code_point = 0;
  const auto size = static_cast<utf8proc_ssize_t>(character.size());
  const auto used = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(character.data()), size, &code_point);
  return used == size ? static_cast<char32_t>(code_point) : replacement_character;
}

std::string encode(char32_t code_point) {
  std::string bytes;
  append_utf8(code_point, bytes);
  return bytes;
}

bool is_space(char32_t code_point) {
  return code_point == '\t' || code_point == 0x1F || is_line_break(code_point) ||
         category(code_point) == UTF8PROC_CATEGORY_ZS;
}

bool is_letter(char32_t code_point) {
  return category(code_point) >= UTF8PROC_CATEGORY_LU && category(code_point) <= UTF8PROC_CATEGORY_LO;
}

bool is_digit(char32_t code_point) {
  return category(code_point) == UTF8PROC_CATEGORY_ND;
}

bool is_letter_or_number(char32_t code_point) {
  return is_letter(code_point) ||
         (category(code_point) >= UTF8PROC_CATEGORY_ND && category(code_point) <= UTF8PROC_CATEGORY_NO);
}

bool is_printable(char32_t code_point) {
  // The separators and the control, format, surrogate and private characters come last.
  return code_point == ' ' ||
         (category(code_point) != UTF8PROC_CATEGORY_CN && category(code_point) < UTF8PROC_CATEGORY_ZS);
}

std::string_view strip(std::string_view text, side ends, std::optional<std::string_view> characters) {
  const auto unwanted = [&](std::string_view character) {
    budget::spend_on_bytes(character.size());
    return characters ? find_bytes(*characters, character) != std::string_view::npos : is_space(decode(character));
  };
  while (ends != side::right && !text.empty() && unwanted(first_character(text)))
    text.remove_prefix(first_character(text).size());
  while (ends != side::left && !text.empty() && unwanted(last_character(text)))
    text.remove_suffix(last_character(text).size());
  return text;
}

std::size_t find_bytes(std::string_view text, std::string_view needle, std::size_t from) {
  if (from + needle.size() > text.size())
    return std::string_view::npos;
  if (needle.empty())
    return from;
  const auto* start = text.data() + from;
  const auto* found = static_cast<const char*>(::memmem(start, text.size() - from, needle.data(), needle.size()));
  budget::spend_on_bytes(needle.size() + (found ? static_cast<std::size_t>(found - start) : text.size() - from));
  return found ? static_cast<std::size_t>(found - text.data()) : std::string_view::npos;
}

std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends) {
  std::vector<std::string_view> lines;
  const auto* start = text.data();
  while (!text.empty()) {
    const auto character = pop_character(text);
    if (!is_line_break(decode(character)))
      continue;
    if (character == "\r" && text.starts_with('\n'))
      text.remove_prefix(1);
    budget::check_memory(2 * lines.size() * sizeof(std::string_view));
    lines.emplace_back(start, keep_ends ? text.data() : character.data());
    start = text.data();
  }
  if (start != text.data())
    lines.emplace_back(start, text.data());
  return lines;
}

std::string change_case(std::string_view text, casing wanted) {
  text_builder out;
  bool in_word = false;
  for (bool first = true; !text.empty(); first = false) {
    const auto character = pop_character(text);
    const auto code_point = decode(character);
    if (code_point == replacement_character)
      out << character;
    else if (wanted == casing::upper || (wanted == casing::capitalized && first) ||
             (wanted == casing::title && !in_word))
      write_capital(out, code_point, wanted != casing::upper);
    else
      write_lower(out, code_point, in_word && (text.empty() || !is_cased(decode(first_character(text)))));
    in_word = is_cased(code_point);
  }
  return out.take();
}

bool has_case(std::string_view text, casing wanted) {
  bool found = false;
  while (!text.empty()) {
    const auto code_point = decode(pop_character(text));
    if (!is_cased(code_point))
      continue;
    if (category(code_point) != (wanted == casing::lower ? UTF8PROC_CATEGORY_LL : UTF8PROC_CATEGORY_LU))
      return false;
    found = true;
  }
  return found;
}

}  // namespace dynamo::jinja
