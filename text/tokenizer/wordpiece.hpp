#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <string_view>

#include "base/status.hpp"
#include "base/types.hpp"
#include "text/tokenizer/tokenizer_file.hpp"
#include "text/tokenizer/vocabulary.hpp"

namespace dynamo::tokenizing {

/// BERT's "model" of tokenizer.json, which keeps taking the longest token that the rest of a word starts with.
class wordpiece_model {
public:
  static bool is_named_by(const section& settings);
  static absl::StatusOr<wordpiece_model> read(const section& settings, vocabulary tokens);

  const vocabulary& tokens() const { return tokens_; }

  /// A word that is too long, or that tokens cannot spell to its end, is one unknown token.
  absl::Status split(std::string_view word, absl::FunctionRef<absl::Status(token_id)> sink) const;

  void each_member(auto& visit) { visit(tokens_, prefix_, unknown_, longest_token_bytes_, max_word_characters_); }

private:
  vocabulary tokens_;
  table<char> prefix_;  // Of the tokens that continue a word.
  token_id unknown_ = 0;
  std::size_t longest_token_bytes_ = 0;
  std::size_t max_word_characters_ = 0;
};

}  // namespace dynamo::tokenizing
