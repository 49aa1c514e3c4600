#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/block_hash.hpp"

namespace dynamo {

/// Blocks that have entered a pool's cache, or left it, one after another.
struct block_run {
  bool stored = false;
  std::vector<block_hash> hashes;
};

/// Keeps account of one worker's KV blocks; the executor holds their bytes. A block is used (someone holds it), cached
/// (nobody does, but it can be found by its hash) or free. Cached blocks are evicted least recently released first.
class block_pool {
public:
  explicit block_pool(int total_blocks) : total_{total_blocks} {}

  int total() const { return total_; }
  int used() const { return used_; }
  int cached() const { return cached_; }
  int available() const { return total_ - used_; }
  int free() const { return available() - cached_; }

  /// A block with one holder and no content. `available()` must be positive.
  block_id allocate();

  /// Adds a holder to the block with this content, if there is one.
  std::optional<block_id> acquire(const block_hash& hash);

  /// Adds a holder to a used block.
  void retain(block_id id);

  void release(block_id id);

  /// Says that a used block is full and will not change. Does nothing if another block has that content.
  void publish(block_id id, const block_hash& hash);

  bool contains(const block_hash& hash) const { return by_hash_.contains(hash); }

  /// All that `acquire` would find, mostly in the order of their sequences.
  std::vector<block_hash> contents() const;

  /// How that set has changed since the last call.
  std::vector<block_run> take_changes();

private:
  static constexpr block_id none = -1;

  struct block {
    int holders = 0;
    std::optional<block_hash> hash;
    block_id older = none;  // These two link the cached blocks.
    block_id newer = none;
  };

  block_id take_unused();
  void unlink(block_id id);
  void record(bool stored, const block_hash& hash);

  int total_;
  int used_ = 0;
  int cached_ = 0;
  std::vector<block> blocks_;  // Grows on demand, and free blocks are reused first, so idle pages stay untouched.
  std::vector<block_id> free_;
  block_id oldest_ = none;
  block_id newest_ = none;
  absl::flat_hash_map<block_hash, block_id> by_hash_;
  std::vector<block_run> changes_;
};

/// Refuses a prompt that is longer than a whole pool.
absl::Status check_fits_pool(std::int64_t prompt_tokens, std::int64_t pool_tokens);

}  // namespace dynamo
