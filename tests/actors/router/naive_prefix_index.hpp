#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <vector>

#include "actors/router/prefix_index.hpp"

namespace dynamo::test {

/// What `prefix_index` must agree with: a list of holders for each block.
class naive_prefix_index {
public:
  using slot = prefix_index::slot;

  void store(slot worker, std::span<const block_hash> blocks) {
    for (const auto& block : blocks) {
      auto& workers = holders_[block];
      if (std::ranges::find(workers, worker) == workers.end())
        workers.push_back(worker);
    }
  }

  void remove(slot worker, std::span<const block_hash> blocks) {
    for (const auto& block : blocks) {
      auto& workers = holders_[block];
      workers.erase(std::remove(workers.begin(), workers.end(), worker), workers.end());
      if (workers.empty())
        holders_.erase(block);
    }
  }

  void clear(slot worker) {
    std::vector<block_hash> all;
    all.reserve(holders_.size());
    for (const auto& entry : holders_)
      all.push_back(entry.first);
    remove(worker, all);
  }

  void match(std::span<const block_hash> chain, std::span<std::uint32_t> overlaps) const {
    std::ranges::fill(overlaps, 0);
    for (std::uint32_t depth = 0; depth < chain.size(); ++depth) {
      const auto found = holders_.find(chain[depth]);
      if (found == holders_.end())
        return;
      for (const auto worker : found->second)
        overlaps[worker] += overlaps[worker] == depth ? 1 : 0;
    }
  }

  std::size_t size() const { return holders_.size(); }

private:
  absl::flat_hash_map<block_hash, absl::InlinedVector<slot, 4>> holders_;
};

}  // namespace dynamo::test
