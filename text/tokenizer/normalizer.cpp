#include "text/tokenizer/normalizer.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bitset>
#include <limits>
#include <span>

#include "text/tokenizer/pattern.hpp"
#include "text/utf8.hpp"

namespace dynamo::tokenizing {
namespace {

/// NFC, NFD, NFKC or NFKD. utf8proc's own driver is not used: it orders marks in quadratic time, and spends as long on
/// text that is normal already, as nearly all is.
class unicode_form {
public:
  unicode_form(bool compatibility, bool compose)
      : options_{static_cast<utf8proc_option_t>(UTF8PROC_STABLE | (compatibility ? UTF8PROC_COMPAT : 0) |
                                                (compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE))} {
    cluster codes;
    for (utf8proc_int32_t code = 0; code < static_cast<utf8proc_int32_t>(stable_.size()); ++code) {
      decomposition parts;
      const auto decomposed = decompose(code, parts);
      codes.assign(decomposed.begin(), decomposed.end());
      settle(codes);
      stable_[static_cast<std::size_t>(code)] = codes.size() == 1 && codes.front() == code && !joins_previous(code);
    }
  }

  absl::StatusOr<fragment> operator()(fragment input, std::string& storage) const {
    cluster codes;
    auto rest = input.text;
    for (auto stable = stable_prefix(rest); stable.size() < rest.size(); stable = stable_prefix(rest)) {
      // The last stable character may compose with what follows it.
      stable.remove_suffix(stable.empty() ? 0 : last_character(stable).size());
      storage += stable;
      rest.remove_prefix(stable.size());
      rewrite_unstable(rest, codes, storage);
      if (storage.size() > max_text_bytes)
        return text_too_long();
    }
    if (!storage.empty())
      input.text = storage += rest;
    return input;
  }

private:
  using cluster = std::vector<utf8proc_int32_t>;
  using decomposition = std::array<utf8proc_int32_t, 18>;  // U+FDFA has the longest.

  static int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

  /// Marks, and the vowels and final consonants of Hangul.
  static bool joins_previous(utf8proc_int32_t code) {
    const auto category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC || (code >= 0x1161 && code <= 0x1175) ||
           (code >= 0x11A8 && code <= 0x11C2);
  }

  bool is_stable(char32_t code) const { return code < stable_.size() && stable_[code]; }

  std::string_view stable_prefix(std::string_view text) const {
    auto rest = text;
    for (auto next = rest; !next.empty() && is_stable(take_code_point(next));)
      rest = next;
    return text.substr(0, text.size() - rest.size());
  }

  /// Consumes one character, and those after it up to the next stable one.
  void rewrite_unstable(std::string_view& rest, cluster& codes, std::string& out) const {
    do {
      decomposition parts;
      for (const auto code : decompose(static_cast<utf8proc_int32_t>(take_code_point(rest)), parts)) {
        if (is_stable(static_cast<char32_t>(code)))
          flush(codes, out);
        codes.push_back(code);
      }
    } while (!rest.empty() && !is_stable(first_code_point(rest)));
    flush(codes, out);
  }

  std::span<const utf8proc_int32_t> decompose(utf8proc_int32_t code, decomposition& parts) const {
    const auto count = utf8proc_decompose_char(code, parts.data(), std::ssize(parts), options_, nullptr);
    DYNAMO_ASSERT(count > 0 && count <= std::ssize(parts));
    return {parts.data(), static_cast<std::size_t>(count)};
  }

  /// Puts each run of marks in canonical order, and composes if the form does.
  void settle(cluster& codes) const {
    for (auto run = codes.begin(); run != codes.end();) {
      const auto end = std::find_if(run, codes.end(), [](auto code) { return combining_class(code) == 0; });
      if (end - run > 1)
        std::stable_sort(run, end, [](auto a, auto b) { return combining_class(a) < combining_class(b); });
      run = end == codes.end() ? end : end + 1;
    }
    codes.resize(static_cast<std::size_t>(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options_)));
  }

  void flush(cluster& codes, std::string& out) const {
    settle(codes);
    for (const auto code : codes)
      append_utf8(static_cast<char32_t>(code), out);
    codes.clear();
  }

  utf8proc_option_t options_;
  std::bitset<0x10000> stable_;  // Characters that the form keeps, and that never join the one before.
};

absl::StatusOr<fragment> lowercase(fragment input, std::string& storage) {
  for (auto rest = input.text; !rest.empty();) {
    const auto code = take_code_point(rest);
    append_utf8(static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(code))), storage);
    if (code == U'İ')  // The only letter whose lower case is two characters.
      append_utf8(U'\u0307', storage);
  }
  return fragment{storage, input.starts_input};
}

/// Drops controls and the like, and makes all whitespace a space.
absl::StatusOr<fragment> clean_for_bert(fragment input, std::string& storage) {
  for (auto rest = input.text; !rest.empty();) {
    const auto code = take_code_point(rest);
    const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
    if (code == '\t' || code == '\n' || code == '\r' || category == UTF8PROC_CATEGORY_ZS ||
        category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP)
      storage += ' ';
    else if (code != 0xFFFD && category != UTF8PROC_CATEGORY_CC && category != UTF8PROC_CATEGORY_CF &&
             category != UTF8PROC_CATEGORY_CO)
      append_utf8(code, storage);
  }
  return fragment{storage, input.starts_input};
}

absl::StatusOr<fragment> space_ideographs(fragment input, std::string& storage) {
  // As in the tokenizers package, which starts Extension E at U+2B920 and not at U+2B820.
  static constexpr std::array<std::array<char32_t, 2>, 7> blocks{{{0x3400, 0x4DBF},
                                                                  {0x4E00, 0x9FFF},
                                                                  {0xF900, 0xFAFF},
                                                                  {0x20000, 0x2A6DF},
                                                                  {0x2A700, 0x2B81F},
                                                                  {0x2B920, 0x2CEAF},
                                                                  {0x2F800, 0x2FA1F}}};
  for (auto rest = input.text; !rest.empty();) {
    const auto character = first_character(rest);
    const auto code = take_code_point(rest);
    if (std::ranges::any_of(blocks, [code](const auto& block) { return code >= block[0] && code <= block[1]; }))
      storage.append(" ").append(character).append(" ");
    else
      storage += character;
  }
  if (storage.size() > max_text_bytes)
    return text_too_long();
  return fragment{storage, input.starts_input};
}

absl::StatusOr<fragment> drop_nonspacing_marks(fragment input, std::string& storage) {
  for (auto rest = input.text; !rest.empty();)
    if (const auto code = take_code_point(rest);
        utf8proc_category(static_cast<utf8proc_int32_t>(code)) != UTF8PROC_CATEGORY_MN)
      append_utf8(code, storage);
  return fragment{storage, input.starts_input};
}

absl::Status add_bert_steps(const section& settings, std::vector<normalizer::step>& steps) {
  DYNAMO_ASSIGN_OR_RETURN(const bool cleans, settings["clean_text"].flag(true));
  DYNAMO_ASSIGN_OR_RETURN(const bool spaces, settings["handle_chinese_chars"].flag(true));
  DYNAMO_ASSIGN_OR_RETURN(const bool lowers, settings["lowercase"].flag(true));
  DYNAMO_ASSIGN_OR_RETURN(const bool strips_accents, settings["strip_accents"].flag(lowers));
  if (cleans)
    steps.emplace_back(clean_for_bert);
  if (spaces)
    steps.emplace_back(space_ideographs);
  if (strips_accents) {
    steps.emplace_back(unicode_form{false, false});
    steps.emplace_back(drop_nonspacing_marks);
  }
  if (lowers)
    steps.emplace_back(lowercase);
  return absl::OkStatus();
}

absl::StatusOr<normalizer::step> read_prepend(const section& settings) {
  DYNAMO_ASSIGN_OR_RETURN(const auto prefix, settings["prepend"].text());
  return [prefix](fragment input, std::string& storage) {
    storage.append(prefix).append(input.text);
    return fragment{storage, input.starts_input};
  };
}

absl::StatusOr<normalizer::step> read_replace(const section& settings) {
  DYNAMO_ASSIGN_OR_RETURN(const auto target, pattern::read(settings["pattern"]));
  DYNAMO_ASSIGN_OR_RETURN(const auto content, settings["content"].text());
  return [target, content](fragment input, std::string& storage) -> absl::StatusOr<fragment> {
    DYNAMO_ASSIGN_OR_RETURN(storage, target.replace_all(input.text, content));
    // A replacement counts as standing where the last character of its match stood.
    DYNAMO_ASSIGN_OR_RETURN(const auto first, target.find(input.text));
    const auto kept_bytes = content.empty() ? 0 : first_character(input.text).size();
    const bool start_is_gone = first && first->begin == 0 && first->end > kept_bytes;
    return fragment{storage, input.starts_input && !start_is_gone};
  };
}

absl::StatusOr<normalizer::step> read_strip(const section& settings) {
  DYNAMO_ASSIGN_OR_RETURN(const bool left, settings["strip_left"].flag(true));
  DYNAMO_ASSIGN_OR_RETURN(const bool right, settings["strip_right"].flag(true));
  return [left, right](fragment input, std::string& /*storage*/) {
    if (right)
      input.text.remove_suffix(trailing_whitespace_bytes(input.text));
    return input.slice(left ? leading_whitespace_bytes(input.text) : 0, input.text.size());
  };
}

absl::StatusOr<normalizer::step> read_step(const section& settings) {
  const auto type = settings.type();
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD")
    return unicode_form{type.starts_with("NFK"), type.ends_with('C')};
  if (type == "Lowercase")
    return &lowercase;
  if (type == "Prepend")
    return read_prepend(settings);
  if (type == "Replace")
    return read_replace(settings);
  if (type == "Strip")
    return read_strip(settings);
  return settings.unsupported();
}

double max_shrinkage_of(const section& settings) {
  const auto type = settings.type();
  if (type == "NFC" || type == "NFKC")
    return 4;  // The longest canonical decomposition.
  const bool replaces_one_for_one =
      settings["pattern"]["String"].character().ok() &&
      std::ranges::any_of(settings["content"].text().value_or(""), begins_counted_character);
  const bool may_delete = type == "Strip" || type == "BertNormalizer" || (type == "Replace" && !replaces_one_for_one);
  return may_delete ? std::numeric_limits<double>::infinity() : 1;
}

}  // namespace

absl::StatusOr<normalizer> normalizer::read(const section& settings) {
  normalizer result;
  DYNAMO_ASSIGN_OR_RETURN(const auto steps, settings.steps("normalizers"));
  for (const auto& step_settings : steps) {
    if (step_settings.type() == "BertNormalizer") {
      DYNAMO_RETURN_IF_ERROR(add_bert_steps(step_settings, result.steps_));
    } else {
      DYNAMO_ASSIGN_OR_RETURN(result.steps_.emplace_back(), read_step(step_settings));
    }
    result.max_shrinkage_ *= max_shrinkage_of(step_settings);
  }
  return result;
}

absl::StatusOr<fragment> normalizer::apply(fragment input, std::string& storage) const {
  for (const auto& rewrite : steps_) {
    if (input.text.empty())
      break;
    std::string written;
    DYNAMO_ASSIGN_OR_RETURN(input, rewrite(input, written));
    if (!written.empty())
      input.text = storage = std::move(written);
  }
  return input;
}

}  // namespace dynamo::tokenizing
