#pragma once

#include <memory>
#include <string>

#include "base/types.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo {

struct detokenizer_options {
  bool skip_special = true;
  /// True for a chat reply, which loses the space that SentencePiece puts before a text. False for a raw completion,
  /// where that space parts the output from the prompt.
  bool starts_text = true;
};

/// Decodes one sequence a token at a time, with constant work for each. When the output starts a text, the joined
/// pieces equal tokenizer::decode of all its tokens.
class detokenizer {
public:
  explicit detokenizer(std::shared_ptr<const tokenizer> source, detokenizer_options options = {});

  /// The characters that this token completes, which may be none. Always valid UTF-8: bytes that can never form a
  /// character become U+FFFD.
  std::string push(token_id id);

  /// U+FFFD if the sequence ended inside a character, otherwise nothing.
  std::string finish();

private:
  std::shared_ptr<const tokenizer> tokenizer_;
  bool skip_special_;
  tokenizer::decode_position position_;
  std::string unfinished_;  // At most three bytes between calls.
};

}  // namespace dynamo
