#include "text/detokenizer.hpp"

#include <utility>

#include "text/utf8.hpp"

namespace dynamo {

detokenizer::detokenizer(std::shared_ptr<const tokenizer> source, detokenizer_options options)
    : tokenizer_{std::move(source)},
      skip_special_{options.skip_special},
      position_{.at_first_token = options.starts_text, .at_first_character = options.starts_text} {}

std::string detokenizer::push(token_id id) {
  if (skip_special_ && tokenizer_->is_special(id))
    return {};
  tokenizer_->append_bytes(id, position_, unfinished_);
  return take_whole_characters(unfinished_);
}

std::string detokenizer::finish() {
  return repair_utf8(std::exchange(unfinished_, {}));
}

}  // namespace dynamo
