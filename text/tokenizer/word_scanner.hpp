#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace dynamo::tokenizing {

/// The regular expressions that most models split by are written out as code, which is many times faster.
///
/// A scanner fills `ends` with those of the words from `from` on, until it or the text runs out, and returns how many.
/// The text is valid UTF-8.
using word_scanner = std::size_t (*)(std::string_view text, std::size_t from, std::span<std::uint32_t> ends);

inline constexpr std::string_view gpt2_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view llama3_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
inline constexpr std::string_view qwen_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

/// Null unless `regex` is one of those. With `digits_apart`, the text is first split around each digit.
word_scanner find_word_scanner(std::string_view regex, bool digits_apart);

}  // namespace dynamo::tokenizing
