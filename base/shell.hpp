#pragma once

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo {

/// Quoted, if a POSIX shell needs that to take it for one argument.
inline std::string shell_word(const std::string& text) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(static_cast<unsigned char>(c)) ||
           std::string_view{"_-+=./,:@"}.find(c) != std::string::npos;
  };
  const bool is_bare = !text.empty() && text.front() != '=' && std::ranges::all_of(text, is_plain);
  return is_bare ? text : "'" + absl::StrReplaceAll(text, {{"'", R"('\'')"}}) + "'";
}

/// Splits a line into arguments by a POSIX shell's quoting. Nothing is expanded, so what only a shell could run, such
/// as a pipe or a variable, is refused.
absl::StatusOr<std::vector<std::string>> shell_words(std::string_view line);

}  // namespace dynamo
