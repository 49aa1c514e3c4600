#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// Python's view of text, over UTF-8. A character is a byte and the continuation bytes after it, so that bytes which
/// are not UTF-8 pass through unharmed.
namespace dynamo::jinja {

/// Unlike their namesakes in text/utf8.hpp, these two take any bytes. The text must not be empty.
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);
/// Removes the first character and returns it.
std::string_view pop_character(std::string_view& text);

/// U+FFFD for a malformed character.
char32_t decode(std::string_view character);
std::string encode(char32_t code_point);

bool is_space(char32_t code_point);
bool is_letter(char32_t code_point);
bool is_digit(char32_t code_point);
bool is_letter_or_number(char32_t code_point);
bool is_printable(char32_t code_point);

enum class side { left, right, both };

/// Removes any of `characters` from the ends, or white space without them.
std::string_view strip(std::string_view text, side ends, std::optional<std::string_view> characters = {});

/// Like `string_view::find`, but linear on any input.
std::size_t find_bytes(std::string_view text, std::string_view needle, std::size_t from = 0);

std::vector<std::string_view> split_lines(std::string_view text, bool keep_ends);

enum class casing { lower, upper, capitalized, title };

std::string change_case(std::string_view text, casing wanted);
/// Whether there are cased letters, and all are as `wanted`, which is lower or upper.
bool has_case(std::string_view text, casing wanted);

}  // namespace dynamo::jinja
