#pragma once

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "actors/router/index/holding.hpp"
#include "actors/router/index/worker_set.hpp"

namespace dynamo {

/// In a set of holders, a worker's device is its slot, its host tier is this much more, and its disk twice as much. So
/// a hash is stored once for all tiers, and a graph without tiers pays nothing for them.
inline constexpr std::uint32_t tier_stride = 1U << 24;

/// Follows a chain from its start, 64 workers at a time. A worker's counts are touched only where its source changes.
class prefix_walk {
public:
  /// `holdings` are all zero, and `first` holds the chain's first block.
  prefix_walk(const worker_set& first, std::span<holding> holdings) : holdings_{holdings} {
    for (const auto [index, bits] : first.words()) {
      const auto own = index % tier_words;
      auto* found = std::ranges::lower_bound(groups_, own, {}, &group::index);
      if (found == groups_.end() || found->index != own)
        found = groups_.insert(found, {.index = own});
      found->unbroken |= bits;
      found->device |= index == own ? bits : 0;
    }
  }

  bool has_ended() const { return groups_.empty(); }

  /// From block `depth` on, the chain has these holders. An empty set ends the walk.
  void step(const worker_set& holders, std::uint32_t depth) {
    cursor devices{holders.words()};
    cursor hosts = devices;
    cursor disks = devices;
    bool some_ended = false;
    for (auto& each : groups_) {
      const auto on_device = devices.bits_at(each.index);
      if ((each.device & on_device) == each.unbroken)
        continue;
      const auto in_memory = on_device | hosts.bits_at(each.index + tier_words);
      const auto device = each.device & on_device;
      each.unbroken &= in_memory | disks.bits_at(each.index + 2 * tier_words);
      change(each.index, each.device, device, &holding::device, depth);
      change(each.index, each.host, each.unbroken & in_memory & ~device, &holding::host, depth);
      change(each.index, each.disk, each.unbroken & ~in_memory, &holding::disk, depth);
      some_ended |= each.unbroken == 0;
    }
    if (some_ended)
      groups_.erase(std::ranges::remove(groups_, 0U, &group::unbroken).begin(), groups_.end());
  }

private:
  static constexpr std::uint32_t tier_words = tier_stride / 64;

  /// The workers of one word. Each that is `unbroken` has the current block from one of the three sources.
  struct group {
    std::uint32_t index = 0;
    std::uint64_t unbroken = 0;
    std::uint64_t device = 0;
    std::uint64_t host = 0;
    std::uint64_t disk = 0;
  };

  /// Reads words in rising order.
  struct cursor {
    std::span<const worker_set::word> rest;

    std::uint64_t bits_at(std::uint32_t index) {
      if (rest.empty() || rest.back().index < index)
        return 0;
      while (rest.front().index < index)
        rest = rest.subspan(1);
      return rest.front().index == index ? rest.front().bits : 0;
    }
  };

  /// Taking a count from the depth where a source begins, and again where it ends, adds the distance between the two.
  void change(std::uint32_t index, std::uint64_t& workers, std::uint64_t to, std::uint32_t holding::* source,
              std::uint32_t depth) {
    for (auto changed = workers ^ to; changed != 0; changed &= changed - 1) {
      auto& count = holdings_[index * 64 + static_cast<std::uint32_t>(std::countr_zero(changed))].*source;
      count = depth - count;
    }
    workers = to;
  }

  std::span<holding> holdings_;
  absl::InlinedVector<group, 16> groups_;  // By index.
};

}  // namespace dynamo
