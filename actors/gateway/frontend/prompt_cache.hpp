#pragma once

#include <absl/container/flat_hash_map.h>

#include <list>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "engine/kv/block_chain.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo {

/// Remembers the tokens and block hashes of rendered chats, a few turns to a part, so that the next turn is tokenized
/// and hashed only from where it differs. It keeps no text. One tokenizer's; thread-safe.
class prompt_cache {
public:
  static constexpr std::size_t least_part_bytes = 1024;

  struct prompt {
    std::vector<token_id> tokens;
    block_chain hashes;  ///< Of some leading blocks.
    std::size_t reused_tokens = 0;
  };

  /// The least recently used parts go first.
  explicit prompt_cache(std::size_t capacity_bytes) : capacity_bytes_{capacity_bytes} {}

  /// The tokens and errors of `tokenizer::encode` without special tokens. Nothing is shared between two roots, so a
  /// cache salt divides this cache too.
  absl::StatusOr<prompt> encode(const tokenizer& vocabulary, std::string_view text, std::size_t max_tokens,
                                const block_hash& root, std::size_t block_size);

  std::size_t bytes() const;

private:
  struct part {
    std::size_t bytes() const;

    block_hash key;  // Covers the root, the block size and all the text up to its end.
    std::vector<token_id> tokens;
    block_chain hashes;  // Of the blocks that end in it.
  };
  using part_list = std::list<std::shared_ptr<const part>>;

  std::shared_ptr<const part> find(const block_hash& key);
  void keep(std::shared_ptr<const part> made);

  const std::size_t capacity_bytes_;
  mutable std::mutex mutex_;
  part_list by_age_;
  absl::flat_hash_map<block_hash, part_list::iterator> places_;
  std::size_t bytes_ = 0;
};

}  // namespace dynamo
