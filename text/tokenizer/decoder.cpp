#include "text/tokenizer/decoder.hpp"

#include <absl/strings/str_replace.h>

#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "text/tokenizer/byte_spelling.hpp"
#include "text/tokenizer/fragment.hpp"
#include "text/tokenizer/pattern.hpp"
#include "text/tokenizer/pre_tokenizer.hpp"
#include "text/utf8.hpp"

namespace dynamo::tokenizing {
namespace {

using token_step = std::function<absl::StatusOr<std::string>(std::string_view token, bool is_first)>;

struct strip {
  static absl::StatusOr<strip> read(const section& settings) {
    strip result;
    DYNAMO_ASSIGN_OR_RETURN(result.character, settings["content"].character());
    DYNAMO_ASSIGN_OR_RETURN(result.from_start, settings["start"].count());
    DYNAMO_ASSIGN_OR_RETURN(result.from_end, settings["stop"].count());
    return result;
  }

  std::string operator()(std::string_view token, bool /*is_first*/) const {
    for (std::size_t count = 0; count < from_start && token.starts_with(character); ++count)
      token.remove_prefix(character.size());
    for (std::size_t count = 0; count < from_end && token.ends_with(character); ++count)
      token.remove_suffix(character.size());
    return std::string{token};
  }

  std::string character = " ";
  std::size_t from_start = 0;
  std::size_t from_end = 0;
};

/// A token with a character outside the byte alphabet, as an added one may have, stands for itself.
std::string byte_level(std::string_view token, bool /*is_first*/) {
  std::string bytes;
  for (auto rest = token; !rest.empty();) {
    const auto byte = byte_of_character(take_code_point(rest));
    if (!byte)
      return std::string{token};
    bytes += *byte;
  }
  return bytes;
}

std::string byte_fallback(std::string_view token, bool /*is_first*/) {
  const auto byte = byte_of_fallback_token(token);
  return byte ? std::string(1, *byte) : std::string{token};
}

std::string join_with_spaces(std::string_view token, bool is_first) {
  return (is_first ? "" : " ") + std::string{token};
}

absl::StatusOr<token_step> read_wordpiece_joining(const section& settings) {
  static constexpr std::array<std::pair<const char*, const char*>, 11> cleanups{{{" .", "."},
                                                                                 {" ?", "?"},
                                                                                 {" !", "!"},
                                                                                 {" ,", ","},
                                                                                 {" ' ", "'"},
                                                                                 {" n't", "n't"},
                                                                                 {" 'm", "'m"},
                                                                                 {" do not", " don't"},
                                                                                 {" 's", "'s"},
                                                                                 {" 've", "'ve"},
                                                                                 {" 're", "'re"}}};
  DYNAMO_ASSIGN_OR_RETURN(const auto prefix, settings["prefix"].text("##"));
  DYNAMO_ASSIGN_OR_RETURN(const bool cleans_up, settings["cleanup"].flag(true));
  return [prefix, cleans_up](std::string_view token, bool is_first) {
    const bool continues = !is_first && token.starts_with(prefix);
    auto text = continues ? std::string{token.substr(prefix.size())} : join_with_spaces(token, is_first);
    if (cleans_up)
      for (const auto& [from, to] : cleanups)
        if (text.find(from) != std::string::npos)
          absl::StrReplaceAll({{from, to}}, &text);
    return text;
  };
}

/// The steps of a decoder, parted into those that see one token and the Strip that sees the whole text.
class decoder_plan {
public:
  static absl::StatusOr<decoder_plan> read(const section& settings) {
    decoder_plan plan;
    if (!settings.present()) {
      plan.token_steps_.emplace_back(join_with_spaces);
      plan.first_token_differs_ = true;
    }
    DYNAMO_ASSIGN_OR_RETURN(const auto steps, settings.steps("decoders"));
    for (const auto& step : steps)
      DYNAMO_RETURN_IF_ERROR(plan.add(step));
    return plan;
  }

  absl::StatusOr<string_table> decode_each(std::span<const std::string_view> spellings, bool is_first) const {
    string_table table;
    std::string token;
    for (const auto spelling : spellings) {
      token = spelling;
      for (auto step = token_steps_.begin(); step != token_steps_.end() && !spelling.empty(); ++step) {
        DYNAMO_ASSIGN_OR_RETURN(token, (*step)(token, is_first));
      }
      table.push_back(token);
      if (table.total_bytes() > max_text_bytes)
        return text_too_long();
    }
    return table;
  }

  bool first_token_differs() const { return first_token_differs_; }
  const strip& text_strip() const { return text_strip_; }

private:
  absl::Status add(const section& settings) {
    const auto type = settings.type();
    if (type == "Strip" && fused_ && text_strip_.from_start == 0) {
      DYNAMO_ASSIGN_OR_RETURN(text_strip_, strip::read(settings));
      if (text_strip_.from_end > 0 || text_strip_.character.size() > 1)
        return invalid("{}: a Strip of the whole text is supported only for an ASCII character at its start",
                       settings.path());
    } else if (type != "Fuse") {
      DYNAMO_ASSIGN_OR_RETURN(token_steps_.emplace_back(), read_token_step(settings));
      if (!joined_by_.empty())
        return invalid("{}: {} after {} is not supported", settings.path(), type, joined_by_);
    }
    fused_ = fused_ || type == "Fuse" || type == "ByteLevel";
    if (joined_by_.empty() && (fused_ || type == "ByteFallback"))
      joined_by_ = type;
    return absl::OkStatus();
  }

  absl::StatusOr<token_step> read_token_step(const section& settings) {
    const auto type = settings.type();
    if (type == "ByteLevel")
      return &byte_level;
    if (type == "ByteFallback")
      return &byte_fallback;
    if (type == "Strip") {
      DYNAMO_ASSIGN_OR_RETURN(auto step, strip::read(settings));
      return step;
    }
    if (type == "Replace") {
      DYNAMO_ASSIGN_OR_RETURN(const auto target, pattern::read(settings["pattern"]));
      DYNAMO_ASSIGN_OR_RETURN(const auto content, settings["content"].text());
      return [target, content](std::string_view token, bool) { return target.replace_all(token, content); };
    }
    if (type == "WordPiece") {
      first_token_differs_ = true;
      return read_wordpiece_joining(settings);
    }
    if (type == "Metaspace") {
      DYNAMO_ASSIGN_OR_RETURN(const auto style, metaspace::read(settings));
      const bool prepends = style.prepend != metaspace::prepend_scheme::never;
      first_token_differs_ = first_token_differs_ || prepends;
      return [prepends, target = pattern::literal(style.replacement)](std::string_view token, bool is_first) {
        return target.replace_all(token, is_first && prepends ? "" : " ");
      };
    }
    return settings.unsupported();
  }

  std::vector<token_step> token_steps_;
  strip text_strip_;
  std::string joined_by_;  // The first step that joins tokens. Later ones no longer see them one by one.
  bool fused_ = false;     // Whether all tokens have become one text.
  bool first_token_differs_ = false;
};

}  // namespace

absl::StatusOr<decoder> decoder::read(const section& settings, std::span<const std::string_view> spellings) {
  DYNAMO_ASSIGN_OR_RETURN(const auto plan, decoder_plan::read(settings));
  decoder result;
  DYNAMO_ASSIGN_OR_RETURN(result.bytes_, plan.decode_each(spellings, false));
  if (plan.first_token_differs()) {
    DYNAMO_ASSIGN_OR_RETURN(result.bytes_when_first_, plan.decode_each(spellings, true));
  }
  result.stripped_character_ = plan.text_strip().character.front();
  result.max_stripped_ = plan.text_strip().from_start;
  return result;
}

std::string_view decoder::token_bytes(token_id id) const {
  return id >= 0 && static_cast<std::size_t>(id) < size() ? bytes_[static_cast<std::size_t>(id)] : "";
}

void decoder::append_bytes(token_id id, tokenizer::decode_position& position, std::string& out) const {
  auto bytes = token_bytes(id);
  if (bytes.empty())
    return;
  if (std::exchange(position.at_first_token, false) && bytes_when_first_.size() > 0)
    bytes = bytes_when_first_[static_cast<std::size_t>(id)];
  while (position.at_first_character && !bytes.empty()) {
    if (bytes.front() == stripped_character_ && position.stripped_characters < max_stripped_) {
      bytes.remove_prefix(1);
      ++position.stripped_characters;
    } else {
      position.at_first_character = false;
    }
  }
  out += bytes;
}

}  // namespace dynamo::tokenizing
