#include "text/tokenizer/pattern.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>

#include "text/tokenizer/fragment.hpp"
#include "text/utf8.hpp"

namespace dynamo::tokenizing {
namespace {

/// Rewrites an expression from Oniguruma's dialect into PCRE2's.
class translator {
public:
  explicit translator(std::string_view source) : rest_{source} {}

  absl::StatusOr<std::string> run() && {
    while (!rest_.empty()) {
      if (rest_.front() == '\\')
        DYNAMO_RETURN_IF_ERROR(escape());
      else
        DYNAMO_RETURN_IF_ERROR(in_class_ ? class_member() : outside_class());
    }
    return std::move(out_);
  }

private:
  static absl::Status refuse(std::string_view construct) {
    return invalid("\"{}\" in a regular expression is not supported", construct);
  }

  absl::Status emit(std::string_view text, std::size_t source_bytes) {
    out_ += text;
    rest_.remove_prefix(source_bytes);
    return absl::OkStatus();
  }

  absl::Status copy(std::size_t bytes) {
    const auto text = rest_.substr(0, bytes);
    return emit(text, text.size());
  }

  absl::Status outside_class() {
    if (rest_.starts_with("(?")) {
      // Of the flags, only "i" means the same in both.
      for (const std::string_view opening : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"})
        if (rest_.starts_with(opening))
          return copy(opening.size());
      return out_.empty() && rest_.starts_with("(?i)") ? copy(4) : refuse(rest_.substr(0, 3));
    }
    // In Oniguruma "{1,3}+" repeats the repetition, where PCRE2 makes it possessive.
    if (rest_.starts_with("}+") || rest_.starts_with("{,") || rest_.starts_with("(*"))
      return refuse(rest_.substr(0, 2));
    in_class_ = rest_.front() == '[';
    for (const std::string_view opening : {"[^]", "[]"})
      if (rest_.starts_with(opening))
        return copy(opening.size());
    return copy(1);
  }

  absl::Status class_member() {
    // PCRE2 has neither nested classes nor their intersection.
    if (rest_.starts_with('[') || rest_.starts_with("&&"))
      return refuse(rest_.substr(0, 2));
    in_class_ = rest_.front() != ']';
    return copy(1);
  }

  absl::Status escape() {
    // PCRE2's own \s takes in U+180E, and its \w leaves out marks.
    constexpr std::string_view word = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
    constexpr std::string_view latin1_numbers = R"(\xB2\xB3\xB9\xBC-\xBE)";  // Word characters outside a class only.
    const char letter = rest_.size() > 1 ? rest_[1] : '\0';
    switch (letter) {
      case 's':
        return emit(R"(\p{White_Space})", 2);
      case 'S':
        return emit(R"(\P{White_Space})", 2);
      case 'w':
        return in_class_ ? emit(word, 2) : emit(fmt::format("[{}{}]", word, latin1_numbers), 2);
      case 'W':
        return in_class_ ? refuse(R"([\W])") : emit(fmt::format("[^{}{}]", word, latin1_numbers), 2);
      case 'p':
      case 'P':
        return property();
      case 'x':
        return copy(braced_argument().empty() ? 2 : braced_argument().size() + 4);
      case 'u':
        return rest_.size() < 6 ? refuse(rest_) : emit(fmt::format(R"(\x{{{}}})", rest_.substr(2, 4)), 6);
      case 'v':
        return emit(R"(\x0B)", 2);
      default:
        const bool is_letter = (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z');
        const bool same_in_both = std::string_view{"AzZdDaefnrt"}.find(letter) != std::string_view::npos;
        return is_letter && !same_in_both ? refuse(rest_.substr(0, 2)) : copy(2);
    }
  }

  /// What stands between the braces after a two-byte escape such as \p.
  std::string_view braced_argument() const {
    const auto end = rest_.find('}');
    return rest_.substr(2).starts_with('{') && end != std::string_view::npos ? rest_.substr(3, end - 3) : "";
  }

  absl::Status property() {
    const auto name = braced_argument();
    if (name.empty())
      return refuse(rest_.substr(0, 2));
    // Longer names are scripts. Without "sc:", PCRE2 adds the characters that a script shares with others.
    return emit(fmt::format("{}{{{}{}}}", rest_.substr(0, 2), name.size() > 2 ? "sc:" : "", name), name.size() + 4);
  }

  std::string_view rest_;
  std::string out_;
  bool in_class_ = false;
};

template <auto release>
struct releaser {
  void operator()(auto* object) const { release(object); }
};

template <class T, auto release>
using owned = std::unique_ptr<T, releaser<release>>;

/// What a search writes to; one for each thread.
struct match_state {
  /// Only repeated groups use the stack. It is address space until they do.
  static constexpr std::size_t max_stack_bytes = std::size_t{16} << 20;

  match_state() {
    DYNAMO_ASSERT(data && context);
    pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
    pcre2_set_heap_limit(context.get(), max_stack_bytes >> 10U);
  }

  owned<pcre2_match_data, pcre2_match_data_free> data{pcre2_match_data_create(1, nullptr)};
  owned<pcre2_match_context, pcre2_match_context_free> context{pcre2_match_context_create(nullptr)};
  owned<pcre2_jit_stack, pcre2_jit_stack_free> stack{pcre2_jit_stack_create(32768, max_stack_bytes, nullptr)};
};

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> buffer{};
  const int length = pcre2_get_error_message(code, buffer.data(), buffer.size());
  return {buffer.begin(), buffer.begin() + std::max(length, 0)};
}

PCRE2_SPTR code_units(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.data());
}

/// Unicode's White_Space property.
bool is_whitespace(char32_t code) {
  constexpr std::u32string_view others = U" \x85\xA0\u1680\u2028\u2029\u202F\u205F\u3000";
  return (code >= '\t' && code <= '\r') || (code >= 0x2000 && code <= 0x200A) ||
         others.find(code) != std::u32string_view::npos;
}

}  // namespace

class pattern::program {
public:
  explicit program(pcre2_code* code) : code_{code} {
    // Where executable memory is forbidden this fails, and pcre2_match interprets.
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  }

  absl::StatusOr<std::optional<span>> find(std::string_view text, std::size_t from) const {
    thread_local const match_state state;
    // Room to back up over the whole text several times, but not to run away.
    const auto steps = std::min<std::size_t>(10'000'000 + (8 * (text.size() - from)), UINT32_MAX);
    pcre2_set_match_limit(state.context.get(), static_cast<std::uint32_t>(steps));
    const int result = pcre2_match(code_.get(), code_units(text), text.size(), from, PCRE2_NO_UTF_CHECK,
                                   state.data.get(), state.context.get());
    if (result == PCRE2_ERROR_NOMATCH)
      return std::nullopt;
    if (result < 0)
      return invalid("the tokenizer's regular expression gave up on this text: {}", error_text(result));
    const auto* offsets = pcre2_get_ovector_pointer(state.data.get());
    return span{offsets[0], offsets[1]};
  }

private:
  owned<pcre2_code, pcre2_code_free> code_;
};

pattern pattern::literal(std::string text) {
  pattern result;
  result.literal_ = std::move(text);
  return result;
}

absl::StatusOr<pattern> pattern::regex(std::string_view source) {
  DYNAMO_ASSIGN_OR_RETURN(const auto translated, translator{source}.run());
  int error = 0;
  PCRE2_SIZE error_offset = 0;
  auto* code = pcre2_compile(code_units(translated), translated.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error,
                             &error_offset, nullptr);
  if (code == nullptr)
    return invalid("the regular expression does not compile: {}", error_text(error));
  pattern result;
  result.program_ = std::make_shared<const program>(code);
  return result;
}

absl::StatusOr<pattern> pattern::read(const section& settings) {
  if (!settings["Regex"].present()) {
    DYNAMO_ASSIGN_OR_RETURN(auto text, settings["String"].text());
    return literal(std::move(text));
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto source, settings["Regex"].text());
  auto result = regex(source);
  if (!result.ok())
    return invalid("{}: {}", settings.path(), message_of(result.status()));
  return result;
}

absl::StatusOr<std::optional<pattern::span>> pattern::find(std::string_view text, std::size_t from) const {
  if (program_)
    return program_->find(text, from);
  const auto begin = text.find(literal_, from);
  if (begin == std::string_view::npos)
    return std::nullopt;
  return span{begin, begin + literal_.size()};
}

absl::Status pattern::for_each_span(std::string_view text, span_sink sink) const {
  if (text.empty())
    return absl::OkStatus();
  std::size_t covered = 0;
  bool any_match = false;
  for (std::size_t from = 0; from < text.size() || covered < from;) {
    DYNAMO_ASSIGN_OR_RETURN(const auto match, find(text, from));
    if (!match)
      break;
    // An empty match does not count where the one before it ended.
    if (any_match && match->end == covered) {
      from += utf8_length(text[from]);
      continue;
    }
    if (covered < match->begin)
      DYNAMO_RETURN_IF_ERROR(sink(covered, match->begin, false));
    DYNAMO_RETURN_IF_ERROR(sink(match->begin, match->end, true));
    from = covered = match->end;
    any_match = true;
  }
  return covered < text.size() ? sink(covered, text.size(), false) : absl::OkStatus();
}

absl::StatusOr<std::string> pattern::replace_all(std::string_view text, std::string_view replacement) const {
  std::string result;
  result.reserve(text.size());
  DYNAMO_RETURN_IF_ERROR(for_each_span(text, [&](std::size_t begin, std::size_t end, bool is_match) {
    result += is_match ? replacement : text.substr(begin, end - begin);
    return result.size() > max_text_bytes ? text_too_long() : absl::OkStatus();
  }));
  return result;
}

bool is_word_character(std::string_view character) {
  static const auto word = pattern::regex(fmt::format("[{}]", word_characters));
  DYNAMO_ASSERT(word.ok());
  return word->find(character).value_or(std::nullopt).has_value();
}

std::size_t leading_whitespace_bytes(std::string_view text) {
  auto rest = text;
  while (!rest.empty() && is_whitespace(first_code_point(rest)))
    take_code_point(rest);
  return text.size() - rest.size();
}

std::size_t trailing_whitespace_bytes(std::string_view text) {
  auto rest = text;
  while (!rest.empty() && is_whitespace(first_code_point(last_character(rest))))
    rest.remove_suffix(last_character(rest).size());
  return text.size() - rest.size();
}

}  // namespace dynamo::tokenizing
