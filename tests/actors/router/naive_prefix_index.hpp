#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "actors/router/prefix_index.hpp"

namespace dynamo::test {

/// What `prefix_index` must agree with: a list of holders for each block.
class naive_prefix_index {
public:
  using slot = prefix_index::slot;
  using tier = prefix_index::tier;

  void store(slot worker, std::span<const block_hash> blocks, tier level = tier::device) {
    for (const auto& block : blocks) {
      auto& places = holders_[block];
      if (std::ranges::find(places, place{level, worker}) == places.end())
        places.insert(std::ranges::upper_bound(places, place{level, worker}), {level, worker});
    }
  }

  void remove(slot worker, std::span<const block_hash> blocks, tier level = tier::device) {
    for (const auto& block : blocks) {
      auto& places = holders_[block];
      places.erase(std::remove(places.begin(), places.end(), place{level, worker}), places.end());
      if (places.empty())
        holders_.erase(block);
    }
  }

  void clear(slot worker) {
    std::vector<block_hash> all;
    all.reserve(holders_.size());
    for (const auto& entry : holders_)
      all.push_back(entry.first);
    for (const auto level : {tier::device, tier::host, tier::disk})
      remove(worker, all, level);
  }

  void match(std::span<const block_hash> chain, std::span<holding> holdings) const {
    std::ranges::fill(holdings, holding{});
    for (std::uint32_t depth = 0; depth < chain.size(); ++depth) {
      const auto found = holders_.find(chain[depth]);
      if (found == holders_.end())
        return;
      for (const auto& [level, worker] : found->second) {
        auto& held = holdings[worker];
        if (held.blocks() != depth)
          continue;
        if (level == tier::device && held.device == depth)
          ++held.device;
        else
          ++(level == tier::disk ? held.disk : held.host);
      }
    }
  }

  std::size_t size() const { return holders_.size(); }

private:
  using place = std::pair<tier, slot>;

  absl::flat_hash_map<block_hash, absl::InlinedVector<place, 4>> holders_;  // The nearest tier first.
};

}  // namespace dynamo::test
