#pragma once

#include <compare>
#include <cstddef>
#include <map>
#include <vector>

#include "base/index_range.hpp"
#include "base/types.hpp"
#include "engine/executor.hpp"
#include "transport/bulk.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// What must be equal for two workers to exchange blocks, or for one to read what another has stored. How they are
/// spread over ranks is no part of it.
pb::KvFormat format_of(const executor_info& device);

kv_spread spread_of(const pb::Replica& worker);

struct rank_pair {
  int reader = 0;
  int source = 0;

  auto operator<=>(const rank_pair&) const = default;
};

using rank_copies = std::map<rank_pair, std::vector<bulk_copy>>;

/// Where a worker's blocks lie in the memory of its ranks: each one's part of the pool, and straight after that of the
/// first, the host tier, which keeps each block in one piece with all its heads. A place is a block of the pool or,
/// counting on from those, a slot of the host tier.
class block_map {
public:
  explicit block_map(const kv_layout& layout);

  std::size_t block_bytes() const { return block_bytes_; }
  std::size_t device_bytes() const { return device_bytes_; }  ///< Of one rank.
  block_id place_of_slot(block_id slot) const { return device_blocks_ + slot; }
  int ranks() const { return spread_.ranks(); }

  /// Adds the copies that bring a block here, joining those that continue one another on both sides.
  void add_copies(const block_map& source, block_id from, block_id to, rank_copies& copies) const;

  /// Every pair that copies from `source` to the pool may have, or with `to_host_tier`, to any place.
  std::vector<rank_pair> pairs_with(const block_map& source, bool to_host_tier = false) const;

private:
  /// A rank that has some heads of a block.
  struct holder {
    int rank = 0;
    index_range heads;
  };

  int holders(block_id place) const { return place < device_blocks_ ? spread_.tensor : 1; }
  holder holder_of(block_id place, int member) const;
  std::size_t offset_of(block_id place, const holder& who, const kv_layer& layer, std::size_t bytes_before) const;

  std::vector<kv_layer> layers_;
  int device_blocks_;
  kv_spread spread_;
  int heads_;
  std::size_t block_bytes_ = 0;
  std::size_t device_bytes_ = 0;
};

}  // namespace dynamo
