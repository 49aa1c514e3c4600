#pragma once

#include <absl/container/flat_hash_map.h>

#include <functional>
#include <span>
#include <vector>

#include "engine/kv/block_pool.hpp"
#include "engine/kv/tiers/tier_parts.hpp"
#include "engine/kv/tiers/tier_set.hpp"

namespace dynamo {

/// The blocks in host memory. All that moves between the device and a store passes through here, so a slow store never
/// holds a block of the device. A slot can be found only once its bytes are there.
class host_tier {
public:
  using slots = std::vector<block_id>;

  host_tier(const home_thread& home, const host_sizes& sizes, block_medium& medium, block_pool& device,
            const eviction_policy& policy)
      : home_{home}, sizes_{sizes}, medium_{medium}, device_{device}, pool_{sizes.slots, policy} {}

  const host_sizes& sizes() const { return sizes_; }
  block_medium& medium() { return medium_; }
  block_pool& pool() { return pool_; }
  const block_pool& pool() const { return pool_; }
  std::uint64_t written_blocks() const { return written_; }

  /// The blocks of the device that only a copy to this tier holds.
  int sole_holds() const;

  /// Takes slots for the leading blocks that are here or on the device, as far as there is room, and returns them at
  /// once. When they have their bytes, `done` gets them, and must release them.
  slots save(chain_part part, std::function<void(slots)> done);

  /// The same for blocks that a store holds. The status says why there are fewer than there was room for.
  void load(block_medium& store, chain_part part, std::function<void(slots, absl::Status)> done);

private:
  block_id allocate();
  slots finish_save(const chain_part& part, slots held, const block_medium::batch& copied, int good);

  const home_thread& home_;
  host_sizes sizes_;
  block_medium& medium_;
  block_pool& device_;
  block_pool pool_;
  absl::flat_hash_map<block_hash, block_descriptor> arriving_;  // From the device.
  std::uint64_t written_ = 0;
};

}  // namespace dynamo
