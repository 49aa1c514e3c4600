#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/pages.hpp"
#include "engine/executor.hpp"
#include "engine/kv/block_map.hpp"
#include "engine/kv/stores/stores.hpp"

namespace dynamo {

/// How a worker's host memory for KV is used, in blocks.
struct host_sizes {
  int slots = 0;
  bool caches = false;  ///< Or else it only holds pins, and what is on its way to or from a store.
  int pin_quota = 0;
  int batch = 0;  ///< The most that one transfer to or from a store may hold.
  std::size_t block_bytes = 0;
};

/// Refuses sizes that hold no block, or too many.
absl::StatusOr<host_sizes> size_host_tier(const pb::TierSettings& settings, const kv_layout& kv);

/// What a worker's tiers are made of. A store without a medium is absent, and one without a capacity is shared.
struct tier_set {
  host_sizes sizes;
  memory_block memory;                 ///< The host tier's. It outlives the media.
  std::unique_ptr<block_medium> host;  ///< `here` is on the device and `there` a slot. Writes end in order.
  disk_store disk;
  disk_store object;

  std::span<std::byte> host_memory() const { return {memory.get(), memory ? sizes.slots * sizes.block_bytes : 0}; }
};

/// `device` must outlive them. The host tier's medium is one for a pool in this process's host memory.
absl::StatusOr<tier_set> open_tiers(const pb::TierSettings& settings, const std::string& node, executor& device);

/// Copies between a pool in host memory and the host tier, on the caller's thread.
struct host_copier {
  block_map map;
  std::span<std::byte> device;
  std::span<std::byte> slots;

  transfer_result to_device(const block_medium::batch& blocks) const { return copy(blocks, /*down=*/false); }
  transfer_result to_host(const block_medium::batch& blocks) const { return copy(blocks, /*down=*/true); }
  transfer_result copy(const block_medium::batch& blocks, bool down) const;
};

}  // namespace dynamo
