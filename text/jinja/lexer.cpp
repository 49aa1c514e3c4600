#include "text/jinja/lexer.hpp"

#include <algorithm>
#include <charconv>
#include <optional>

#include "text/jinja/unicode.hpp"

namespace dynamo::jinja {
namespace {

constexpr auto npos = std::string_view::npos;
constexpr std::string_view decimal_digits = "0123456789";

/// Every kind of line ending becomes "\n", and one at the very end is dropped.
std::string normalize_newlines(std::string_view source) {
  std::string text;
  int line = 1;
  while (!source.empty()) {
    if (source.starts_with("\r\n"))
      source.remove_prefix(1);
    const auto character = pop_character(source);
    if (encode(decode(character)) != character)
      fail_at(line, "the text is not UTF-8");
    text += character == "\r" ? "\n" : character;
    line += text.back() == '\n';
  }
  if (text.ends_with('\n'))
    text.pop_back();
  return text;
}

bool take(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix))
    return false;
  text.remove_prefix(prefix.size());
  return true;
}

/// Takes the end of a tag and the white space that it swallows. A plain one swallows a newline if `trims`.
bool take_tag_end(std::string_view& text, std::string_view closer, bool trims) {
  auto rest = text;
  const bool strips = take(rest, "-");
  const bool keeps = !strips && trims && take(rest, "+");
  if (!take(rest, closer))
    return false;
  if (strips)
    rest = strip(rest, side::left);
  else if (trims && !keeps)
    take(rest, "\n");
  text = rest;
  return true;
}

/// What follows the block tag at the start of `text`, if that holds just `word`.
std::optional<std::string_view> after_bare_tag(std::string_view text, std::string_view word, bool trims) {
  if (!take(text, "{%"))
    return std::nullopt;
  if (!take(text, "-"))
    take(text, "+");
  text = strip(text, side::left);
  if (!take(text, word))
    return std::nullopt;
  text = strip(text, side::left);
  return take_tag_end(text, "%}", trims) ? std::optional{text} : std::nullopt;
}

/// The size of a run of `digits` with single underscores between them.
std::size_t digits_size(std::string_view text, std::string_view digits) {
  const auto is_digit_at = [&](std::size_t at) { return at < text.size() && digits.find(text[at]) != npos; };
  std::size_t size = 0;
  while (is_digit_at(size) || (size > 0 && is_digit_at(size + 1) && text[size] == '_'))
    ++size;
  return size;
}

class lexer {
public:
  explicit lexer(std::string_view source) : source_{source}, rest_{source} {}

  std::vector<token> run() {
    while (!rest_.empty()) {
      take_text(next_tag());
      if (const auto content = after_bare_tag(rest_, "raw", false))
        take_raw(*content);
      else if (rest_.starts_with("{#"))
        skip_comment();
      else if (!rest_.empty())
        take_tag();
    }
    emit(token_kind::end, "");
    return std::move(tokens_);
  }

private:
  std::size_t position() const { return source_.size() - rest_.size(); }

  int line() {
    line_ += static_cast<int>(std::count(source_.begin() + counted_, source_.begin() + position(), '\n'));
    counted_ = position();
    return line_;
  }

  void emit(token_kind type, std::string_view text, value number = {}) {
    tokens_.push_back({type, line(), std::string{text}, std::move(number)});
  }

  void emit_next(token_kind type, std::size_t size, value number = {}) {
    emit(type, rest_.substr(0, size), std::move(number));
    rest_.remove_prefix(size);
  }

  std::size_t next_tag() const {
    for (auto at = rest_.find('{'); at != npos; at = rest_.find('{', at + 1))
      if (rest_.substr(at + 1, 1).find_first_of("{%#") == 0)
        return at;
    return rest_.size();
  }

  /// Emits the text before a tag, less the white space that the tag swallows.
  void take_text(std::size_t size) {
    auto text = rest_.substr(0, size);
    const auto tag = rest_.substr(size, 3);
    if (tag.ends_with('-')) {
      text = strip(text, side::right);
    } else if (!tag.empty() && !tag.ends_with('+') && !tag.starts_with("{{")) {
      const auto line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || position() == 0 || source_[position() - 1] == '\n';
      if (starts_line && strip(text.substr(line_start), side::left).empty())
        text = text.substr(0, line_start);
    }
    if (!text.empty())
      emit(token_kind::text, text);
    rest_.remove_prefix(size);
  }

  void take_raw(std::string_view content) {
    const int first_line = line();
    rest_ = content;
    for (auto at = rest_.find("{%"); at != npos; at = rest_.find("{%", at + 1)) {
      if (const auto after = after_bare_tag(rest_.substr(at), "endraw", true)) {
        take_text(at);
        rest_ = *after;
        return;
      }
    }
    fail_at(first_line, "'raw' has no 'endraw'");
  }

  void skip_tag_start() {
    rest_.remove_prefix(2);
    if (!take(rest_, "-"))
      take(rest_, "+");
  }

  void skip_comment() {
    const int first_line = line();
    skip_tag_start();
    for (; !take_tag_end(rest_, "#}", true); rest_.remove_prefix(1))
      if (rest_.empty())
        fail_at(first_line, "a comment is not closed");
  }

  void take_tag() {
    const bool block = rest_.starts_with("{%");
    const std::string_view closer = block ? "%}" : "}}";
    const int first_line = line();
    emit(block ? token_kind::block_begin : token_kind::output_begin, rest_.substr(0, 2));
    skip_tag_start();
    open_brackets_ = 0;
    while (true) {
      rest_ = strip(rest_, side::left);
      if (rest_.empty())
        fail_at(first_line, fmt::format("a tag is not closed with '{}'", closer));
      // Inside brackets, "}}" closes two dicts.
      if (auto after = rest_; (block || open_brackets_ == 0) && take_tag_end(after, closer, block)) {
        emit(block ? token_kind::block_end : token_kind::output_end, closer);
        rest_ = after;
        return;
      }
      if (rest_[0] == '"' || rest_[0] == '\'')
        take_string();
      else if (decimal_digits.find(rest_[0]) != npos)
        take_number();
      else if (const auto size = name_size())
        emit_next(token_kind::name, size);
      else
        take_punctuation();
    }
  }

  std::size_t name_size() const {
    auto after = rest_;
    while (!after.empty() && (after[0] == '_' || is_letter_or_number(decode(first_character(after)))))
      pop_character(after);
    return rest_.size() - after.size();
  }

  void take_punctuation() {
    for (const auto* pair : {"//", "**", "==", "!=", "<=", ">="})
      if (rest_.starts_with(pair))
        return emit_next(token_kind::punctuation, 2);
    const auto mark = first_character(rest_);
    if (mark.find_first_of("+-*/%~<>=.,:|()[]{}") != 0)
      fail_at(line(), fmt::format("unexpected '{}'", mark));
    if (mark.find_first_of("([{") == 0)
      ++open_brackets_;
    else if (mark.find_first_of(")]}") == 0 && --open_brackets_ < 0)
      fail_at(line(), fmt::format("unexpected '{}'", mark));
    emit_next(token_kind::punctuation, 1);
  }

  template <class Number, class... Base>
  void emit_number(std::size_t start, std::size_t end, Base... base) {
    std::string digits{rest_.substr(start, end - start)};
    std::erase(digits, '_');
    Number number{};
    const auto [stop, problem] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
    if (problem != std::errc{} || stop != digits.data() + digits.size())
      fail_at(line(), "a number is malformed or larger than the limit of 64 bits");
    emit_next(token_kind::number, end, number);
  }

  void take_number() {
    if (const auto mark = rest_.size() > 1 && rest_[0] == '0' ? std::string_view{"bBoOxX"}.find(rest_[1]) : npos;
        mark != npos) {
      const auto end = 2 + digits_size(rest_.substr(2), "0123456789abcdefABCDEF");
      return emit_number<std::uint64_t>(2, end, mark < 2 ? 2 : mark < 4 ? 8 : 16);
    }
    const auto whole = digits_size(rest_, decimal_digits);
    auto end = whole;
    const auto extend = [&](std::string_view prefix) {
      auto after = rest_.substr(end);
      const auto size = take(after, prefix) ? digits_size(after, decimal_digits) : 0;
      end += size > 0 ? prefix.size() + size : 0;
      return size > 0;
    };
    // In `rows.0.1`, both numbers are subscripts.
    if (source_[position() - 1] != '.') {
      extend(".");
      for (const auto* exponent : {"e", "e+", "e-", "E", "E+", "E-"})
        if (extend(exponent))
          break;
    }
    end == whole ? emit_number<std::uint64_t>(0, end) : emit_number<double>(0, end);
  }

  void take_string() {
    const int first_line = line();
    const auto quote = pop_character(rest_);
    std::string text;
    while (!take(rest_, quote)) {
      if (rest_.empty())
        fail_at(first_line, "a string is not closed");
      text += take(rest_, "\\") ? take_escape() : std::string{pop_character(rest_)};
    }
    tokens_.push_back({token_kind::string, first_line, std::move(text)});
  }

  /// Python's escapes, after the backslash.
  std::string take_escape() {
    if (take(rest_, "\n") || rest_.empty())
      return "";
    if (const auto simple = std::string_view{"\\'\"abfnrtv"}.find(rest_[0]); simple != npos) {
      rest_.remove_prefix(1);
      return {"\\'\"\a\b\f\n\r\t\v"[simple]};
    }
    if (rest_[0] == 'N')
      fail_at(line(), "the escape '\\N' is not supported");
    const std::size_t hex_size = take(rest_, "x") ? 2 : take(rest_, "u") ? 4 : take(rest_, "U") ? 8 : 0;
    const auto digits = rest_.substr(0, hex_size > 0 ? hex_size : 3);
    std::uint32_t code_point = 0;
    const auto* end = std::from_chars(digits.begin(), digits.end(), code_point, hex_size > 0 ? 16 : 8).ptr;
    const auto size = static_cast<std::size_t>(end - digits.begin());
    if (size < hex_size || code_point > 0x10FFFF || (code_point >= 0xD800 && code_point <= 0xDFFF))
      fail_at(line(), "an escape names no character");
    rest_.remove_prefix(size);
    return size > 0 ? encode(code_point) : "\\";
  }

  std::string_view source_;
  std::string_view rest_;
  std::vector<token> tokens_;
  int open_brackets_ = 0;
  int line_ = 1;
  std::size_t counted_ = 0;  // The position that `line_` is true of.
};

}  // namespace

void fail_at(int line, std::string_view message) {
  fail("line {}: {}", line, message);
}

std::vector<token> tokenize(std::string_view source) {
  return lexer{normalize_newlines(source)}.run();
}

}  // namespace dynamo::jinja
