#include "graph/file/wording.hpp"

#include <absl/strings/ascii.h>
#include <utf8proc.h>

#include <algorithm>

#include "text/utf8.hpp"

namespace dynamo::graph_file {
namespace {

constexpr std::size_t max_quoted_bytes = 100;
constexpr std::size_t max_listed_choices = 20;

bool is_visible(char32_t code) {
  switch (utf8proc_category(static_cast<utf8proc_int32_t>(code))) {
    case UTF8PROC_CATEGORY_CC:
    case UTF8PROC_CATEGORY_CF:
    case UTF8PROC_CATEGORY_ZL:
    case UTF8PROC_CATEGORY_ZP:
    case UTF8PROC_CATEGORY_ZS:
      return code == ' ';
    default:
      return true;
  }
}

std::string printable_prefix(std::string_view text, std::size_t max_bytes) {
  std::string result;
  while (!text.empty() && result.size() < max_bytes) {
    if (valid_utf8_prefix(text.substr(0, 4)) == 0) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
      text.remove_prefix(1);
    } else if (const auto code = take_code_point(text); is_visible(code)) {
      append_utf8(code, result);
    } else {
      result += code == '\n' ? "\\n" : fmt::format("\\u{:04x}", std::uint32_t{code});
    }
  }
  return text.empty() ? result : result + "...";
}

/// Counts insertions, deletions, replacements and swaps of neighbours.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector cost(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      cost[i][j] =
          std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
    }
  }
  return cost[a.size()][b.size()];
}

std::string folded(std::string_view word) {
  return absl::AsciiStrToLower(std::string{word.substr(0, max_quoted_bytes)});
}

}  // namespace

std::string printable(std::string_view text) {
  return printable_prefix(text, std::string::npos);
}

std::string quote(std::string_view text) {
  return "'" + printable_prefix(text, max_quoted_bytes) + "'";
}

bool is_among(std::string_view word, const names& list) {
  return std::ranges::find(list, word) != list.end();
}

std::string one_of(const names& choices) {
  std::string result;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (i > 0)
      result += i + 1 == choices.size() ? " or " : ", ";
    result += choices[i];
  }
  return result;
}

std::optional<std::string_view> nearest(std::string_view word, const names& choices) {
  const auto typed = folded(word);
  std::optional<std::string_view> best;
  auto best_distance = std::string::npos;
  for (const auto choice : choices) {
    const auto valid = folded(choice);
    const auto distance = edit_distance(typed, valid);
    const bool is_part = std::min(typed.size(), valid.size()) >= 3 &&
                         (valid.find(typed) != std::string::npos || typed.find(valid) != std::string::npos);
    if (distance < best_distance && (is_part || distance <= std::max(typed.size(), valid.size()) / 3)) {
      best = choice;
      best_distance = distance;
    }
  }
  return best;
}

std::string suggest(std::string_view word, const names& choices) {
  if (const auto choice = nearest(word, choices))
    return fmt::format("; did you mean {}?", quote(*choice));
  return choices.empty() || choices.size() > max_listed_choices ? "" : "; expected " + one_of(choices);
}

absl::Status unsupported(std::string_view what) {
  return invalid("{} is not supported by this version", what);
}

absl::Status located(std::string_view place, const absl::Status& cause) {
  return cause.ok() ? cause : invalid("{}: {}", place, message_of(cause));
}

}  // namespace dynamo::graph_file
