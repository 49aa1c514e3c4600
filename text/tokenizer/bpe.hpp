#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "text/tokenizer/tokenizer_file.hpp"
#include "text/tokenizer/vocabulary.hpp"
#include "text/tokenizer/word_scanner.hpp"

namespace dynamo::tokenizing {

/// The "model" of tokenizer.json: byte-pair encoding, which starts from a word's characters and keeps merging the
/// adjacent pair of the lowest rank.
class bpe_model {
public:
  bpe_model() = default;

  static absl::StatusOr<bpe_model> read(const section& settings, vocabulary tokens, const string_table& merge_halves);

  const vocabulary& tokens() const { return tokens_; }
  std::size_t longest_token_characters() const { return longest_token_characters_; }

  /// Whether each counted character is sure to give a symbol, and is neither dropped nor fused into an unknown token.
  bool keeps_characters(bool spelled_as_bytes) const;

  void each_member(auto& visit) {
    visit(tokens_, merges_, pair_filter_, seams_, short_characters_, fallback_bytes_, unknown_,
          longest_token_characters_, fuse_unknown_, ignore_merges_);
  }

private:
  friend class bpe_encoder;

  static constexpr token_id no_token = -1;

  /// A token that merging starts from, with the first and last code points of its spelling.
  struct symbol {
    token_id id = no_token;
    char32_t first = 0;
    char32_t last = 0;
  };

  struct merge {
    std::uint32_t rank;
    token_id result;
  };

  static constexpr std::uint32_t no_rank = UINT32_MAX;
  static constexpr std::uint64_t no_pair = UINT64_MAX;

  struct merge_slot {
    std::uint64_t pair = no_pair;  // The ids of the left and the right token.
    merge outcome{no_rank, no_token};
  };

  explicit bpe_model(vocabulary tokens);

  absl::Status read_options(const section& settings);
  absl::Status read_merges(const string_table& halves);
  symbol symbol_of(std::string_view spelling) const;
  std::size_t slot_of(std::uint64_t pair) const;
  merge merge_of(token_id left, token_id right) const;
  bool may_join(char32_t left, char32_t right) const;

  static std::uint32_t next_serial();

  std::uint32_t serial_ = next_serial();  // Tells the models apart in a `word_cache`.
  vocabulary tokens_;
  table<merge_slot> merges_;          // A hash table with linear probing, a third full.
  table<std::uint32_t> pair_filter_;  // Two bits for each merge's pair, which spare most misses that large table.
  table<std::uint8_t> seams_;         // Bits: a hash set of the pairs of characters that some merge joins.
  table<token_id> short_characters_;  // By code point, for those of one or two bytes.
  std::array<symbol, 256> fallback_bytes_;
  symbol unknown_;
  std::size_t longest_token_characters_ = 1;
  bool fuse_unknown_ = false;
  bool ignore_merges_ = false;
};

/// Collects the tokens of one text, up to a limit. Passing it is kOutOfRange.
class bpe_encoder {
public:
  bpe_encoder(const bpe_model& model, std::size_t max_tokens) : model_{model}, max_tokens_{max_tokens} {}

  absl::Status add_token(token_id id);

  /// Takes O(n log n) time for n characters.
  absl::Status add_word(std::string_view word);

  /// Adds the words that `scanner` finds, each spelled for byte-level BPE.
  absl::Status add_bytes(std::string_view text, word_scanner scanner);

  std::vector<token_id> take() { return std::move(ids_); }
  absl::Status too_many_tokens() const;

private:
  static constexpr std::uint32_t none = bpe_model::no_rank;

  /// A token in the linked list that merging shortens.
  struct node {
    token_id id;
    std::uint32_t previous;
    std::uint32_t next;
    bpe_model::merge with_next;
  };

  bool add_characters(std::string_view word);
  bool add_symbol(const bpe_model::symbol& symbol);
  bool finish_run();
  void merge_short_run();
  void merge_long_run();
  absl::Status add_raw_word(std::string_view bytes);
  void consider_merge(std::uint32_t position);

  const bpe_model& model_;
  std::size_t max_tokens_;
  std::vector<token_id> ids_;
  std::vector<node> run_;  // The symbols since the last place that no merge can cross.
  char32_t run_last_ = 0;
  std::string spelling_;
  std::vector<std::uint64_t> candidates_;  // A min-heap of rank and position.
};

}  // namespace dynamo::tokenizing
