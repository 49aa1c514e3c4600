#pragma once

#include <cstddef>
#include <vector>

#include "base/types.hpp"
#include "engine/executor.hpp"
#include "transport/bulk.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// What must be equal for two workers to exchange blocks, or for one to read what another has stored.
pb::KvFormat format_of(const executor_info& device);

/// Where a worker's blocks lie in its memory: the device's pool, and straight after it the host tier, which keeps each
/// block in one piece. A place is a block of the pool or, counting on from those, a slot of the host tier.
class block_map {
public:
  /// Only the layers' offsets, strides and sizes matter.
  block_map(std::vector<kv_layer> layers, int device_blocks);

  std::size_t block_bytes() const { return block_bytes_; }
  std::size_t device_bytes() const { return device_bytes_; }
  block_id place_of_slot(block_id slot) const { return device_blocks_ + slot; }

  /// Adds the copies that bring a block here, joining those that continue one another on both sides.
  void add_copies(const block_map& source, block_id from, block_id to, std::vector<bulk_copy>& copies) const;

private:
  std::size_t offset_of(block_id place, const kv_layer& layer, std::size_t bytes_before) const;

  std::vector<kv_layer> layers_;
  int device_blocks_;
  std::size_t block_bytes_ = 0;
  std::size_t device_bytes_ = 0;
};

}  // namespace dynamo
