/// The tiers that outlast a worker. Both copy to and from host memory, and check each block that they read.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/kv/transfer.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// The blocks that a store's descriptors mean by `here`, laid end to end.
struct host_blocks {
  std::span<std::byte> memory;
  std::size_t block_bytes = 0;
  pb::KvFormat format;  ///< A block that was stored under another is a miss.
};

/// The caller chooses what to erase, and keeps to `capacity`.
struct disk_store {
  std::unique_ptr<block_medium> medium;
  int capacity = 0;               ///< In blocks.
  std::vector<block_hash> found;  ///< Left by earlier runs, least recently used first. At most `capacity`.
};

/// Takes a folder under `disk_dir` that no running replica has, and that one of `node` had before if there is one.
/// Files of other formats and beyond the cap are deleted in the background, before the first write.
absl::StatusOr<disk_store> open_disk_store(const pb::TierSettings& settings, const std::string& node,
                                           const host_blocks& blocks);

/// Fails for bad settings, but not for a store that is down. The bucket is shared, and keeps to its cap by itself.
absl::StatusOr<std::unique_ptr<block_medium>> open_object_store(const pb::TierSettings& settings,
                                                                const host_blocks& blocks);

}  // namespace dynamo
