#include "text/tokenizer/pre_tokenizer.hpp"

#include <algorithm>

#include "text/tokenizer/byte_spelling.hpp"
#include "text/tokenizer/pattern.hpp"
#include "text/utf8.hpp"

namespace dynamo::tokenizing {
namespace {

using step_list = std::vector<pre_tokenizer::step>;

/// What becomes of the matches at which a text is split.
enum class behavior : std::uint8_t { removed, isolated, merged_with_previous, merged_with_next, contiguous };

class splitter {
public:
  splitter(pattern delimiter, behavior treatment, bool invert = false)
      : delimiter_{std::move(delimiter)}, behavior_{treatment}, invert_{invert} {}

  absl::Status operator()(fragment input, fragment_sink sink) const {
    std::size_t word_begin = 0;
    bool after_delimiter = false;
    const auto end_word = [&](std::size_t end) {
      const auto word = input.slice(std::exchange(word_begin, end), end);
      const bool dropped = word.text.empty() || (after_delimiter && behavior_ == behavior::removed);
      return dropped ? absl::OkStatus() : sink(word);
    };
    DYNAMO_RETURN_IF_ERROR(delimiter_.for_each_span(input.text, [&](std::size_t begin, std::size_t, bool is_match) {
      const bool is_delimiter = is_match != invert_;
      auto status = joins(after_delimiter, is_delimiter) ? absl::OkStatus() : end_word(begin);
      after_delimiter = is_delimiter;
      return status;
    }));
    return end_word(input.text.size());
  }

private:
  bool joins(bool left_is_delimiter, bool right_is_delimiter) const {
    switch (behavior_) {
      case behavior::merged_with_previous:
        return !left_is_delimiter && right_is_delimiter;
      case behavior::merged_with_next:
        return left_is_delimiter && !right_is_delimiter;
      case behavior::contiguous:
        return left_is_delimiter == right_is_delimiter;
      default:
        return false;
    }
  }

  pattern delimiter_;
  behavior behavior_;
  bool invert_;
};

absl::StatusOr<behavior> read_behavior(const section& setting) {
  DYNAMO_ASSIGN_OR_RETURN(const auto name, setting.text("Isolated"));
  if (name == "Removed")
    return behavior::removed;
  if (name == "Isolated")
    return behavior::isolated;
  if (name == "MergedWithPrevious")
    return behavior::merged_with_previous;
  if (name == "MergedWithNext")
    return behavior::merged_with_next;
  if (name == "Contiguous")
    return behavior::contiguous;
  return invalid("{} is {}, which is not supported", setting.path(), name);
}

absl::Status add_regex_split(std::string_view source, behavior treatment, step_list& steps, bool invert = false) {
  DYNAMO_ASSIGN_OR_RETURN(auto delimiter, pattern::regex(source));
  steps.emplace_back(splitter{std::move(delimiter), treatment, invert});
  return absl::OkStatus();
}

absl::Status add_split(const section& settings, step_list& steps) {
  DYNAMO_ASSIGN_OR_RETURN(auto delimiter, pattern::read(settings["pattern"]));
  DYNAMO_ASSIGN_OR_RETURN(const auto treatment, read_behavior(settings["behavior"]));
  DYNAMO_ASSIGN_OR_RETURN(const bool invert, settings["invert"].flag(false));
  steps.emplace_back(splitter{std::move(delimiter), treatment, invert});
  return absl::OkStatus();
}

absl::Status prefix_space(fragment input, fragment_sink sink) {
  return input.text.starts_with(' ') ? sink(input) : sink({' ' + std::string{input.text}, input.starts_input});
}

absl::Status spell_bytes(fragment input, fragment_sink sink) {
  std::string spelling;
  for (const char byte : input.text)
    append_utf8(byte_level_characters[static_cast<unsigned char>(byte)], spelling);
  return sink({spelling, input.starts_input});
}

absl::Status add_byte_level(const section& settings, step_list& steps) {
  DYNAMO_ASSIGN_OR_RETURN(const bool add_prefix_space, settings["add_prefix_space"].flag(true));
  DYNAMO_ASSIGN_OR_RETURN(const bool use_regex, settings["use_regex"].flag(true));
  if (add_prefix_space)
    steps.emplace_back(prefix_space);
  if (use_regex)
    DYNAMO_RETURN_IF_ERROR(add_regex_split(gpt2_words, behavior::isolated, steps));
  steps.emplace_back(spell_bytes);
  return absl::OkStatus();
}

absl::Status add_metaspace(const section& settings, step_list& steps) {
  DYNAMO_ASSIGN_OR_RETURN(const auto style, metaspace::read(settings));
  DYNAMO_ASSIGN_OR_RETURN(const bool split, settings["split"].flag(true));
  steps.emplace_back([style, space = pattern::literal(" ")](fragment input, fragment_sink sink) -> absl::Status {
    using enum metaspace::prepend_scheme;
    DYNAMO_ASSIGN_OR_RETURN(auto text, space.replace_all(input.text, style.replacement));
    const bool prepend = style.prepend == always || (style.prepend == first && input.starts_input);
    if (prepend && !text.starts_with(style.replacement))
      text.insert(0, style.replacement);
    return sink({text, input.starts_input});
  });
  if (split)
    steps.emplace_back(splitter{pattern::literal(style.replacement), behavior::merged_with_next});
  return absl::OkStatus();
}

absl::Status add_steps(const section& settings, step_list& steps) {
  constexpr std::string_view punctuation = R"([\p{P}$+<=>^`|~])";
  const auto type = settings.type();
  if (type == "ByteLevel")
    return add_byte_level(settings, steps);
  if (type == "Metaspace")
    return add_metaspace(settings, steps);
  if (type == "Split")
    return add_split(settings, steps);
  if (type == "Digits") {
    DYNAMO_ASSIGN_OR_RETURN(const bool individual, settings["individual_digits"].flag(false));
    return add_regex_split(individual ? R"(\p{N})" : R"(\p{N}+)", behavior::isolated, steps);
  }
  if (type == "Punctuation") {
    DYNAMO_ASSIGN_OR_RETURN(const auto treatment, read_behavior(settings["behavior"]));
    return add_regex_split(punctuation, treatment, steps);
  }
  if (type == "BertPreTokenizer") {
    DYNAMO_RETURN_IF_ERROR(add_regex_split(R"(\s+)", behavior::removed, steps));
    return add_regex_split(punctuation, behavior::isolated, steps);
  }
  if (type == "Whitespace")
    return add_regex_split(fmt::format(R"([{0}]+|[^{0}\s]+)", word_characters), behavior::removed, steps, true);
  if (type == "WhitespaceSplit")
    return add_regex_split(R"(\s+)", behavior::removed, steps);
  if (type == "CharDelimiterSplit") {
    DYNAMO_ASSIGN_OR_RETURN(auto delimiter, settings["delimiter"].character());
    steps.emplace_back(splitter{pattern::literal(std::move(delimiter)), behavior::removed});
    return absl::OkStatus();
  }
  return settings.unsupported();
}

bool may_remove(const section& settings) {
  const auto type = settings.type();
  if (type == "Metaspace")
    return !std::ranges::any_of(settings["replacement"].text().value_or(""), begins_counted_character);
  if (type == "Split" || type == "Punctuation")
    return settings["behavior"].text().value_or("") == "Removed";
  return type != "ByteLevel" && type != "Digits";
}

/// For steps that have been read without an error.
word_scanner scanner_for(std::span<const section> steps) {
  const auto is_set = [](const section& setting, bool usual) { return setting.flag(usual).value_or(usual); };
  if (steps.empty() || steps.size() > 2 || steps.back().type() != "ByteLevel" ||
      is_set(steps.back()["add_prefix_space"], true))
    return nullptr;
  const auto& first = steps.front();
  if (is_set(steps.back()["use_regex"], true)) {
    const bool digits_apart = first.type() == "Digits" && is_set(first["individual_digits"], false);
    return steps.size() == 1 || digits_apart ? find_word_scanner(gpt2_words, digits_apart) : nullptr;
  }
  if (first.type() != "Split" || is_set(first["invert"], false) ||
      read_behavior(first["behavior"]).value_or(behavior::removed) != behavior::isolated)
    return nullptr;
  return find_word_scanner(first["pattern"]["Regex"].text().value_or(""), false);
}

}  // namespace

absl::StatusOr<metaspace> metaspace::read(const section& settings) {
  DYNAMO_ASSIGN_OR_RETURN(auto replacement, settings["replacement"].character());
  // Older files have only this flag.
  DYNAMO_ASSIGN_OR_RETURN(const bool add_prefix_space, settings["add_prefix_space"].flag(true));
  DYNAMO_ASSIGN_OR_RETURN(const auto scheme, settings["prepend_scheme"].text("always"));
  if (scheme == "never" || !add_prefix_space)
    return metaspace{std::move(replacement), prepend_scheme::never};
  if (scheme == "always" || scheme == "first")
    return metaspace{std::move(replacement), scheme == "first" ? prepend_scheme::first : prepend_scheme::always};
  return invalid("{}.prepend_scheme is {}, which is not supported", settings.path(), scheme);
}

absl::StatusOr<pre_tokenizer> pre_tokenizer::read(const section& settings) {
  pre_tokenizer result;
  DYNAMO_ASSIGN_OR_RETURN(const auto steps, settings.steps("pretokenizers"));
  for (const auto& step_settings : steps) {
    DYNAMO_RETURN_IF_ERROR(add_steps(step_settings, result.steps_));
    result.keeps_characters_ = result.keeps_characters_ && !may_remove(step_settings);
    result.spells_bytes_ = step_settings.type() == "ByteLevel";
  }
  result.scanner_ = scanner_for(steps);
  return result;
}

absl::Status pre_tokenizer::run_from(std::size_t index, fragment input, fragment_sink words) const {
  if (input.text.size() > max_text_bytes)
    return text_too_long();
  if (index == steps_.size())
    return words(input);
  return steps_[index](input, [&](fragment part) { return run_from(index + 1, part, words); });
}

}  // namespace dynamo::tokenizing
