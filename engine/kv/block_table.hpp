#pragma once

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/types.hpp"
#include "engine/kv/block_pool.hpp"
#include "transport/image_marks.hpp"

namespace dynamo {

/// One sequence's tokens, the blocks that it holds for them, and how many of them have their KV there.
class block_table {
public:
  block_table(block_pool& pool, int block_size, const block_hash& root, std::vector<image_mark> images = {})
      : pool_{pool}, size_{block_size}, root_{root}, images_{std::move(images)} {}
  block_table(const block_table&) = delete;
  block_table& operator=(const block_table&) = delete;
  ~block_table() { release(); }

  std::span<const token_id> tokens() const { return tokens_; }
  std::span<const block_id> blocks() const { return blocks_; }
  std::span<const block_hash> hashes() const { return hashes_; }
  int length() const { return static_cast<int>(tokens_.size()); }
  int computed() const { return computed_; }
  int computed_blocks() const { return computed_ / size_; }

  int group() const { return group_; }

  /// For a table that holds no block. Chooses the group of the pool in which it costs least and has room, with `spare`
  /// blocks left over.
  void choose_group(absl::FunctionRef<int(int group)> spare);

  /// Blocks that it must still be given before every token has a slot, and `more` tokens after them.
  int missing_blocks(int more = 0) const {
    return std::max((length() + more + size_ - 1) / size_ - static_cast<int>(blocks_.size()), 0);
  }

  /// The next blocks to compute, as far as a cache could supply them: they are full, not begun, and do not hold the
  /// last token, whose logits are needed.
  std::span<const block_hash> reusable() const;
  const block_hash* next_reusable() const { return reusable().empty() ? nullptr : reusable().data(); }

  /// The block that the next token to compute is in, begun or not, if a cache could supply it.
  const block_hash* block_under_way() const {
    return computed_blocks() < (length() - 1) / size_ ? &hashes_[computed_blocks()] : nullptr;
  }

  /// For an empty table: the hashes of the first blocks of what is about to be appended.
  void assume(std::vector<block_hash> hashes) { hashes_ = std::move(hashes); }
  const block_hash& root() const { return root_; }

  void append(token_id token);
  void append(std::span<const token_id> more);

  /// Marks the blocks that it holds, and those that it will reuse or fill, as used in this way.
  void set_use(const block_use& use);
  const block_use& use() const { return use_; }

  /// Takes from the cache as many of the next blocks as it has. Returns the number of tokens gained.
  int reuse_cached();

  /// What `reuse_cached` would give a table that holds no block.
  int cached_tokens() const;

  /// Its group must have `missing_blocks(more)` available.
  void allocate_missing(int more = 0);

  /// Records that the KV of `count` more tokens is in place, and offers the blocks that this fills to the cache.
  void advance(int count);

  /// Gives up every block. The tokens stay.
  void release();

private:
  void hash_full_blocks();

  block_pool& pool_;
  int size_;
  block_hash root_;
  std::vector<image_mark> images_;
  std::vector<token_id> tokens_;
  std::vector<block_hash> hashes_;  // One for each full block of tokens.
  std::vector<block_id> blocks_;
  int computed_ = 0;
  int group_ = 0;
  block_use use_;
};

}  // namespace dynamo
