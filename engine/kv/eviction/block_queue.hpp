#pragma once

#include <absl/container/btree_set.h>

#include <cstdint>
#include <limits>

#include "engine/kv/eviction/eviction_policy.hpp"

namespace dynamo {

/// Blocks by the time of their use, and those of one use from the tail of the chain to its head.
class block_queue {
public:
  struct entry {
    std::uint64_t when = 0;
    std::int32_t depth = 0;
    block_id id = 0;

    friend bool operator<(const entry& left, const entry& right) {
      if (left.when != right.when)
        return left.when < right.when;
      return left.depth != right.depth ? left.depth > right.depth : left.id < right.id;
    }
  };

  bool empty() const { return blocks_.empty(); }

  // Most blocks come last in the order and go when they are first, and neither case needs a search.
  void insert(block_id id, const block_stamp& stamp) {
    blocks_.insert(blocks_.end(), {stamp.use.when, stamp.depth, id});
  }

  void erase(block_id id, const block_stamp& stamp) {
    if (oldest().id == id)
      blocks_.erase(blocks_.begin());
    else
      blocks_.erase({stamp.use.when, stamp.depth, id});
  }

  /// The deepest block of the oldest use, and of the newest. There must be one.
  const entry& oldest() const { return *blocks_.begin(); }
  const entry& newest() const {
    return *blocks_.lower_bound({newest_use(), std::numeric_limits<std::int32_t>::max(), 0});
  }

  std::uint64_t newest_use() const { return blocks_.rbegin()->when; }

private:
  absl::btree_set<entry> blocks_;
};

}  // namespace dynamo
