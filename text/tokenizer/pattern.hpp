#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.hpp"
#include "text/tokenizer/tokenizer_file.hpp"

namespace dynamo::tokenizing {

/// A string or a regular expression to search for. Thread-safe; all text must be valid UTF-8.
class pattern {
public:
  /// Receives a range of bytes, and whether it is a match or the gap between two.
  using span_sink = absl::FunctionRef<absl::Status(std::size_t begin, std::size_t end, bool is_match)>;

  static pattern literal(std::string text);

  /// Takes Oniguruma's Ruby syntax, as tokenizer.json has it, and refuses what PCRE2 would understand otherwise.
  static absl::StatusOr<pattern> regex(std::string_view source);

  /// From {"String": ...} or {"Regex": ...}.
  static absl::StatusOr<pattern> read(const section& settings);

  /// Covers `text` from left to right. A match may be empty, a gap never is.
  absl::Status for_each_span(std::string_view text, span_sink sink) const;

  absl::StatusOr<std::string> replace_all(std::string_view text, std::string_view replacement) const;

  struct span {
    std::size_t begin;
    std::size_t end;
  };

  /// The first match that begins at or after `from`.
  absl::StatusOr<std::optional<span>> find(std::string_view text, std::size_t from = 0) const;

private:
  class program;

  std::string literal_;
  std::shared_ptr<const program> program_;  // Null for a literal.
};

/// A letter, a mark, a digit or a connector, as Unicode's guidelines for regular expressions define \w.
bool is_word_character(std::string_view character);

/// The members of that class, to stand between the brackets of a regular expression.
inline constexpr std::string_view word_characters = R"(\w\x{200C}\x{200D})";

std::size_t leading_whitespace_bytes(std::string_view text);
std::size_t trailing_whitespace_bytes(std::string_view text);

}  // namespace dynamo::tokenizing
