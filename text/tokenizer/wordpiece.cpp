#include "text/tokenizer/wordpiece.hpp"

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "text/utf8.hpp"

namespace dynamo::tokenizing {

bool wordpiece_model::is_named_by(const section& settings) {
  // Early files do not name the type.
  return settings.type().empty() ? settings["max_input_chars_per_word"].present() : settings.type() == "WordPiece";
}

absl::StatusOr<wordpiece_model> wordpiece_model::read(const section& settings, vocabulary tokens) {
  wordpiece_model model;
  DYNAMO_ASSIGN_OR_RETURN(const auto prefix, settings["continuing_subword_prefix"].text("##"));
  model.prefix_.append(prefix);
  DYNAMO_ASSIGN_OR_RETURN(model.max_word_characters_, settings["max_input_chars_per_word"].count());
  DYNAMO_ASSIGN_OR_RETURN(const auto unknown_spelling, settings["unk_token"].text());
  const auto unknown = tokens.find(unknown_spelling);
  if (!unknown)
    return invalid("{0}.unk_token is not in {0}.vocab", settings.path());
  model.unknown_ = *unknown;
  for (std::size_t entry = 0; entry < tokens.size(); ++entry)
    model.longest_token_bytes_ = std::max(model.longest_token_bytes_, tokens.spelling(entry).size());
  model.tokens_ = std::move(tokens);
  return model;
}

absl::Status wordpiece_model::split(std::string_view word, absl::FunctionRef<absl::Status(token_id)> sink) const {
  if (static_cast<std::size_t>(std::ranges::count_if(word, std::not_fn(is_utf8_continuation))) > max_word_characters_)
    return sink(unknown_);
  std::vector<token_id> ids;
  std::string spelling;
  while (!word.empty()) {
    spelling.assign(prefix_.items().data(), ids.empty() ? 0 : prefix_.size());
    const auto prefix_bytes = spelling.size();
    spelling += word.substr(0, longest_token_bytes_);
    // No token ends inside a character, so such a cut finds none.
    std::optional<token_id> id;
    for (; spelling.size() > prefix_bytes; spelling.pop_back()) {
      id = tokens_.find(spelling);
      if (id)
        break;
    }
    if (!id)
      return sink(unknown_);
    ids.push_back(*id);
    word.remove_prefix(spelling.size() - prefix_bytes);
  }
  for (const auto id : ids)
    DYNAMO_RETURN_IF_ERROR(sink(id));
  return absl::OkStatus();
}

}  // namespace dynamo::tokenizing
