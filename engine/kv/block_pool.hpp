#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "engine/kv/block_chain.hpp"
#include "engine/kv/eviction/eviction_policy.hpp"

namespace dynamo {

/// Keeps account of the KV blocks of one tier, whose bytes are elsewhere. A block is used (someone holds it), cached
/// (nobody does, but it can be found by its hash) or free. The policy chooses which cached block is evicted.
///
/// With data-parallel attention the blocks form equal groups, and a sequence can use those of one group only. Each
/// group may have its own copy of some content.
class block_pool {
public:
  static constexpr int any_group = -1;

  block_pool(int total_blocks, const eviction_policy& policy, int groups = 1);

  int total() const { return total_; }
  int used() const { return used_; }
  int cached() const { return cached_; }
  int available() const { return total_ - used_; }
  int free() const { return available() - cached_; }

  int groups() const { return static_cast<int>(groups_.size()); }
  int available(int group) const { return group_size_ - groups_[group].used; }

  /// The blocks that can be found by their hash, used or not.
  int stored() const;

  /// A block with one holder and no content. The group must have one available.
  block_id allocate(int group = 0);

  /// Frees the cached block that is to go next, and says what it held. The group must have one.
  block_hash evict(int group = 0);

  /// Adds a holder to the block with this content, if there is one.
  std::optional<block_id> acquire(const block_hash& hash, int group = any_group);

  /// The same for as many of the leading blocks as there are.
  std::vector<block_id> acquire_run(std::span<const block_hash> hashes);

  /// Adds a holder to a used block.
  void retain(block_id id);

  void release(block_id id);

  /// The last first, so that free blocks are handed out again in order, and can be copied in one piece.
  void release(std::span<const block_id> ids);

  /// Says that a used block is full and will not change. If another block has that content, that one is touched.
  void publish(block_id id, const block_hash& hash, const block_stamp& stamp);

  /// Records a use of the block with this content. False if there is none.
  bool touch(const block_hash& hash, const block_stamp& stamp);

  /// The block with this content, if there is one, can be found no more.
  void forget(const block_hash& hash);

  bool contains(const block_hash& hash) const { return find(hash).has_value(); }
  std::optional<block_id> find(const block_hash& hash, int group = any_group) const;

  /// How many of the leading ones it contains.
  int run_of(std::span<const block_hash> hashes, int group = any_group) const;

  int holders(block_id id) const { return at(id).holders; }
  const block_stamp& stamp_of(block_id id) const { return at(id).stamp; }

  /// With these two, a reader that holds nothing can learn afterwards that a block kept its content all the while.
  std::uint64_t serial() const { return serial_; }
  bool unchanged_since(block_id id, std::uint64_t serial) const;

  /// All that `acquire` would find, mostly in the order of their sequences.
  std::vector<block_hash> contents() const;

  /// How that set has changed since the last call.
  std::vector<block_run> take_changes();

private:
  struct block {
    int holders = 0;
    std::optional<block_hash> hash;
    block_stamp stamp;
    std::uint64_t published = 0;
  };

  /// It numbers its blocks from 0.
  struct block_group {
    block_id first = 0;
    std::unique_ptr<eviction_order> order;
    int used = 0;
    std::vector<block> blocks;  // Grows on demand, and free blocks are reused first, so idle pages stay untouched.
    std::vector<block_id> free;
    absl::flat_hash_map<block_hash, block_id> by_hash;
  };

  int group_of(block_id id) const { return id < group_size_ ? 0 : id / group_size_; }
  const block& at(block_id id) const { return groups_[group_of(id)].blocks[id - groups_[group_of(id)].first]; }
  void forget(const block_hash& hash, block_group& group);
  void record(bool stored, const block_hash& hash);

  int total_;
  int group_size_;
  const eviction_policy& policy_;
  std::vector<block_group> groups_;
  int used_ = 0;
  int cached_ = 0;
  std::uint64_t serial_ = 0;
  std::vector<block_run> changes_;
};

/// Refuses a prompt that is longer than a whole pool.
absl::Status check_fits_pool(std::int64_t prompt_tokens, std::int64_t pool_tokens);

}  // namespace dynamo
