#include "base/shell.hpp"

#include <utility>

namespace dynamo {
namespace {

absl::Status needs_shell(char sign) {
  return invalid("has '{}', which takes a shell; put it in single quotes to pass it on, or run sh -c", sign);
}

/// `line` starts after the opening quote, and is left after the closing one.
absl::Status read_quoted(char mark, std::string_view& line, std::string& word) {
  for (; !line.empty() && line.front() != mark; line.remove_prefix(1)) {
    if (mark == '"' && (line.front() == '$' || line.front() == '`'))
      return needs_shell(line.front());
    if (mark == '"' && line.size() > 1 && line.front() == '\\' && line.find_first_of("\"\\$`", 1) == 1)
      line.remove_prefix(1);
    word += line.front();
  }
  if (line.empty())
    return invalid("has a {} that is not closed", mark);
  line.remove_prefix(1);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> shell_words(std::string_view line) {
  std::vector<std::string> words;
  bool is_in_word = false;
  while (!line.empty()) {
    auto next = line.front();
    line.remove_prefix(1);
    // YAML's folding turns the line break after a backslash into a space.
    const bool continues = next == '\\' && !is_in_word && line.find_first_of(" \r\n") == 0;
    if (continues || absl::ascii_isspace(static_cast<unsigned char>(next))) {
      is_in_word = false;
      continue;
    }
    if (std::string_view{"|&;<>$`"}.find(next) != std::string_view::npos)
      return needs_shell(next);
    if (!std::exchange(is_in_word, true))
      words.emplace_back();
    if (next == '\'' || next == '"') {
      DYNAMO_RETURN_IF_ERROR(read_quoted(next, line, words.back()));
      continue;
    }
    if (next == '\\' && !line.empty()) {
      next = line.front();
      line.remove_prefix(1);
    }
    words.back() += next;
  }
  return words;
}

}  // namespace dynamo
