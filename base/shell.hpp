#pragma once

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <string>
#include <string_view>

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

}  // namespace dynamo
