#pragma once

#include <absl/container/flat_hash_map.h>

#include <bitset>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "text/tokenizer/fragment.hpp"
#include "text/tokenizer/normalizer.hpp"
#include "text/tokenizer/tokenizer_file.hpp"
#include "text/tokenizer/vocabulary.hpp"

namespace dynamo::tokenizing {

/// An entry of "added_tokens": a string that is one token wherever it stands.
struct added_token {
  token_id id = 0;
  std::string content;
  std::string spelling;  // What is searched for and decoded: the content, normalized if the token is.
  bool special = false;
  bool normalized = false;   // Is searched for after normalization, not before.
  bool single_word = false;  // Does not match next to a word character.
  bool lstrip = false;       // Swallows the whitespace before it.
  bool rstrip = false;       // Swallows the whitespace after it.
};

absl::StatusOr<std::vector<added_token>> read_added_tokens(const section& settings, const vocabulary& tokens,
                                                           const normalizer& normalization);

/// Finds added tokens in a text: the leftmost, and the longest of those that start there.
class added_token_finder {
public:
  using token_sink = absl::FunctionRef<absl::Status(token_id)>;

  void add(const added_token& token);

  /// Passes on the tokens and the text between them, in order. No fragment is empty.
  absl::Status split(fragment input, token_sink tokens, fragment_sink between) const;

  /// Places where a token begins, at least `min_bytes` apart, and where `split` of the two sides gives what it does of
  /// all.
  std::vector<std::size_t> find_cuts(std::string_view text, std::size_t min_bytes) const;

private:
  static constexpr std::uint32_t none = UINT32_MAX;

  const added_token* longest_at_start(std::string_view text) const;

  /// The first token from `search` on, which is left at its start. Null if there is none.
  const added_token* find_next(std::string_view text, std::size_t& search) const;

  std::vector<added_token> tokens_;
  bool has_single_words_ = false;
  std::optional<char> only_first_byte_;
  std::bitset<256> first_bytes_;
  absl::flat_hash_map<std::uint64_t, std::uint32_t> edges_;  // A trie: from a node and a byte to a node.
  std::vector<std::uint32_t> token_at_node_{none};
};

}  // namespace dynamo::tokenizing
