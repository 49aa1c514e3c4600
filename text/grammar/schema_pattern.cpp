#include "text/grammar/schema_pattern.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <utility>

#include "text/utf8.hpp"

namespace dynamo {
namespace {

class pattern_checker {
public:
  explicit pattern_checker(std::string_view pattern) : rest_{pattern} {}

  absl::StatusOr<checked_pattern> run() {
    DYNAMO_ASSIGN_OR_RETURN(const auto size, alternatives(0));
    if (!rest_.empty())
      return invalid("an unmatched parenthesis");
    return checked_pattern{out_, size, classes_ * std::max<std::size_t>(varying_, 1)};
  }

private:
  static constexpr std::size_t max_size = 1'000'000;
  static constexpr int max_depth = 16;
  /// Above this count, XGrammar leaves most of the work to each step of decoding.
  static constexpr std::size_t max_count = 128;
  static constexpr char32_t any_of_a_class = 0x110000;

  struct repetition {
    std::size_t times = 1;
    bool varies = false;
  };

  static bool needs_escape_in_json(char32_t code) { return code < 0x20 || code == '"' || code == '\\'; }

  bool skip(std::string_view text) {
    const bool is_there = rest_.starts_with(text);
    rest_.remove_prefix(is_there ? text.size() : 0);
    return is_there;
  }

  bool copy(std::string_view text) {
    const bool is_there = skip(text);
    out_ += is_there ? text : "";
    return is_there;
  }

  template <class Number>
  bool read_number(Number& number, int base, std::size_t max_digits) {
    const auto digits = rest_.substr(0, max_digits);
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
    rest_.remove_prefix(static_cast<std::size_t>(end - digits.data()));
    return error == std::errc{};
  }

  absl::StatusOr<std::size_t> alternatives(int depth) {
    if (depth > max_depth)
      return invalid("groups nested more than {} deep", max_depth);
    std::size_t size = 0;
    bool is_at_start = true;
    while (!rest_.empty() && rest_.front() != ')') {
      if (copy("|")) {
        is_at_start = true;
      } else if (depth == 0 &&
                 ((is_at_start && skip("^")) || ((rest_ == "$" || rest_.starts_with("$|")) && skip("$")))) {
        continue;
      } else {
        DYNAMO_ASSIGN_OR_RETURN(const auto more, repeated_atom(depth));
        size = std::min(size + more, max_size);
        is_at_start = false;
      }
    }
    return size;
  }

  absl::StatusOr<std::size_t> repeated_atom(int depth) {
    const auto earlier_classes = std::exchange(classes_, 0);
    const auto earlier_varying = std::exchange(varying_, 0);
    DYNAMO_ASSIGN_OR_RETURN(const auto size, atom(depth));
    DYNAMO_ASSIGN_OR_RETURN(const auto count, repetitions());
    varying_ = std::min(earlier_varying + (varying_ * count.times) + (count.varies && classes_ > 0 ? 1 : 0), max_size);
    classes_ = std::min(earlier_classes + (classes_ * count.times), max_size);
    return std::max<std::size_t>(size, 1) * count.times;
  }

  absl::StatusOr<std::size_t> atom(int depth) {
    if (rest_.starts_with('.') || (rest_.starts_with('[') && !rest_.starts_with("[0-9]")) || rest_.starts_with("\\w") ||
        rest_.starts_with("\\W") || rest_.starts_with("\\S") || rest_.starts_with("\\D"))
      ++classes_;
    if (copy("(")) {
      if (!skip("?:") && rest_.starts_with('?'))
        return invalid("a lookaround, a flag or a named group");
      auto size = alternatives(depth + 1);
      return size.ok() && !copy(")") ? invalid("an unmatched parenthesis") : size;
    }
    if (copy("["))
      return character_class();
    if (copy("."))
      return 1;
    if (rest_.front() == '^' || rest_.front() == '$')
      return invalid("an anchor that is not at its start or end");
    if (std::string_view{"*+?{"}.find(rest_.front()) != std::string_view::npos)
      return invalid("a repetition of nothing");
    DYNAMO_ASSIGN_OR_RETURN(const auto code, character());
    if (needs_escape_in_json(code))
      return invalid("a quote, a backslash or a control character");
    return 1;
  }

  absl::StatusOr<std::size_t> character_class() {
    bool is_usable = copy("^");
    if (rest_.starts_with(']'))
      return invalid("an empty class");
    while (!copy("]")) {
      DYNAMO_ASSIGN_OR_RETURN(const auto low, character());
      auto high = low;
      if (low != any_of_a_class && !rest_.starts_with("-]") && copy("-")) {
        DYNAMO_ASSIGN_OR_RETURN(high, character());
        if (high < low || high == any_of_a_class)
          return invalid("a range that is not valid");
      }
      is_usable = is_usable || !needs_escape_in_json(low) || !needs_escape_in_json(high);
    }
    if (!is_usable)
      return invalid("a class of only quotes, backslashes and control characters");
    return 1;
  }

  absl::StatusOr<char32_t> character() {
    for (const auto* shorthand : {"\\d", "\\D", "\\w", "\\W", "\\s", "\\S"})
      if (copy(shorthand))
        return any_of_a_class;
    const bool is_escaped = skip("\\");
    if (rest_.empty())
      return invalid("an unfinished class or escape");
    std::uint32_t code = take_code_point(rest_);
    const auto is_alphanumeric = [&] { return code < 0x80 && std::isalnum(static_cast<int>(code)) != 0; };
    if (is_escaped && is_alphanumeric()) {
      const auto letter = static_cast<char>(code);
      if (const auto at = std::string_view{"tnvfr"}.find(letter); at != std::string_view::npos)
        code = static_cast<std::uint32_t>('\t' + at);
      else if ((letter != 'x' && letter != 'u') || !read_number(code, 16, letter == 'x' ? 2 : 4) ||
               (code >= 0xD800 && code < 0xE000))
        return invalid("the escape \\{}", letter);
    }
    out_ += is_alphanumeric() ? std::string(1, static_cast<char>(code)) : fmt::format("\\u{{{:x}}}", code);
    return code;
  }

  absl::StatusOr<repetition> repetitions() {
    repetition count;
    if (skip("{")) {
      std::size_t low = 0;
      const bool has_count = read_number(low, 10, 9);
      auto high = low;
      const bool is_endless = skip(",") && !read_number(high, 10, 9);
      if (!has_count || !skip("}") || high < low)
        return invalid("a repetition count that is not valid");
      if (low > max_count)
        return invalid("a least count above the limit of {}", max_count);
      high = std::min(high, max_count);
      out_ += is_endless ? fmt::format("{{{},}}", low) : fmt::format("{{{},{}}}", low, high);
      count = {std::max<std::size_t>(high, 1), is_endless || high > low};
    } else if (copy("*") || copy("+") || copy("?")) {
      count.varies = true;
    } else {
      return count;
    }
    skip("?");  // A lazy repetition matches the same strings.
    return count;
  }

  std::string_view rest_;
  std::string out_;
  std::size_t classes_ = 0;
  std::size_t varying_ = 0;
};

}  // namespace

absl::StatusOr<checked_pattern> check_pattern(std::string_view pattern) {
  if (!is_utf8(pattern))
    return invalid("bytes that are not UTF-8");
  return pattern_checker{pattern}.run();
}

}  // namespace dynamo
