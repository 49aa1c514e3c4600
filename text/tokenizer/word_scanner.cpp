#include "text/tokenizer/word_scanner.hpp"

#include <array>
#include <atomic>

#include "text/tokenizer/pattern.hpp"
#include "text/utf8.hpp"

namespace dynamo::tokenizing {
namespace {

enum class glyph : std::uint8_t { unknown, letter, digit, space, other };

/// The regular expressions say, so that both ways of splitting follow one version of Unicode.
[[gnu::noinline]] glyph glyph_beyond_ascii(std::string_view character) {
  static std::array<std::atomic<glyph>, 0x110000> known;
  auto& entry = known[first_code_point(character)];
  if (const auto kind = entry.load(std::memory_order_relaxed); kind != glyph::unknown)
    return kind;
  static const std::array classes{*pattern::regex(R"(\p{L})"), *pattern::regex(R"(\p{N})"), *pattern::regex(R"(\s)")};
  std::size_t index = 0;
  while (index < classes.size() && !classes[index].find(character).value_or(std::nullopt))
    ++index;
  return entry = static_cast<glyph>(index + 1);
}

constexpr auto ascii_glyphs = [] {
  std::array<glyph, 256> kinds{};
  for (unsigned c = 0; c < 0x80; ++c) {
    const bool is_letter = (c | 0x20U) >= 'a' && (c | 0x20U) <= 'z';
    const bool is_space = c == ' ' || (c >= '\t' && c <= '\r');
    kinds[c] = is_letter ? glyph::letter : c >= '0' && c <= '9' ? glyph::digit : is_space ? glyph::space : glyph::other;
  }
  return kinds;
}();

/// Each method takes a position in the text, and most return a later one.
class word_cursor {
public:
  explicit word_cursor(std::string_view text) : text_{text} {}

  template <bool DigitsApart>
  std::size_t gpt2_word(std::size_t at) const {
    if (const auto end = text_[at] == '\'' ? after_contraction(at, 0) : at; end > at)
      return end;
    const auto first = at + static_cast<std::size_t>(text_[at] == ' ');
    const auto kind = kind_at(first);
    if (DigitsApart && kind == glyph::digit)
      return after(at);
    if (kind != glyph::space && kind != glyph::unknown)
      return after_run(first, kind);
    const auto end = after_run(at, glyph::space);
    return DigitsApart && kind_at(end) == glyph::digit ? end : spaces_but_last(at, end);
  }

  template <int MostDigits>
  std::size_t llama3_word(std::size_t at) const {
    if (const auto end = text_[at] == '\'' ? after_contraction(at, 0x20) : at; end > at)
      return end;
    const auto kind = kind_at(at);
    auto end = after(at);
    if (kind == glyph::digit) {
      for (int count = 1; count < MostDigits && kind_at(end) == glyph::digit; ++count)
        end = after(end);
      return end;
    }
    const auto second = kind_at(end);
    if (kind == glyph::letter || (second == glyph::letter && !is_line_end(at)))
      return after_run(end, glyph::letter);
    if (kind == glyph::other || (text_[at] == ' ' && second == glyph::other)) {
      for (end = after_run(end, glyph::other); is_line_end(end);)
        ++end;
      return end;
    }
    end = after_run(end, glyph::space);
    for (auto last = end; last > at; --last)
      if (is_line_end(last - 1))
        return last;
    return spaces_but_last(at, end);
  }

private:
  char byte_at(std::size_t at) const { return at < text_.size() ? text_[at] : '\0'; }
  bool is_line_end(std::size_t at) const { return byte_at(at) == '\n' || byte_at(at) == '\r'; }
  std::size_t after(std::size_t at) const { return at + utf8_length(text_[at]); }
  glyph ascii_kind_at(std::size_t at) const { return ascii_glyphs[static_cast<unsigned char>(text_[at])]; }

  /// Unknown at the end.
  glyph kind_at(std::size_t at) const {
    if (at >= text_.size())
      return glyph::unknown;
    const auto kind = ascii_kind_at(at);
    return kind != glyph::unknown ? kind : glyph_beyond_ascii(first_character(text_.substr(at)));
  }

  std::size_t after_run(std::size_t at, glyph kind) const {
    for (;; at = after(at)) {
      while (at < text_.size() && ascii_kind_at(at) == kind)
        ++at;
      if (static_cast<unsigned char>(byte_at(at)) < 0x80 || kind_at(at) != kind)
        return at;
    }
  }

  /// `case_bit` makes it blind to case, and then the long s is an s.
  std::size_t after_contraction(std::size_t at, int case_bit) const {
    const int first = byte_at(at + 1) | case_bit;
    const int second = byte_at(at + 2) | case_bit;
    if (first == 's' || first == 't' || first == 'm' || first == 'd')
      return at + 2;
    const bool is_long = ((first == 'r' || first == 'v') && second == 'e') || (first == 'l' && second == 'l') ||
                         (case_bit != 0 && text_.substr(at + 1).starts_with("\u017F"));
    return is_long ? at + 3 : at;
  }

  /// The last of several is left for the word that follows.
  std::size_t spaces_but_last(std::size_t at, std::size_t end) const {
    auto last = end - 1;
    while (is_utf8_continuation(text_[last]))
      --last;
    return end < text_.size() && last > at ? last : end;
  }

  std::string_view text_;
};

template <auto Word>
[[gnu::flatten]] std::size_t scan_words(std::string_view text, std::size_t from, std::span<std::uint32_t> ends) {
  const word_cursor cursor{text};
  std::size_t count = 0;
  while (from < text.size() && count < ends.size())
    ends[count++] = static_cast<std::uint32_t>(from = (cursor.*Word)(from));
  return count;
}

}  // namespace

word_scanner find_word_scanner(std::string_view regex, bool digits_apart) {
  if (regex == gpt2_words)
    return digits_apart ? scan_words<&word_cursor::gpt2_word<true>> : scan_words<&word_cursor::gpt2_word<false>>;
  if (digits_apart || (regex != llama3_words && regex != qwen_words))
    return nullptr;
  return regex == qwen_words ? scan_words<&word_cursor::llama3_word<1>> : scan_words<&word_cursor::llama3_word<3>>;
}

}  // namespace dynamo::tokenizing
