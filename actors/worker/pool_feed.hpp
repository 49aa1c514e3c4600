#pragma once

#include <utility>
#include <vector>

#include "actors/worker/router_feed.hpp"
#include "actors/worker_status.hpp"
#include "engine/kv/tiers/tiered_cache.hpp"

namespace dynamo {

/// A worker's own pool and tiers, for its `router_feed`.
class pool_feed final : public feed_source {
public:
  explicit pool_feed(tiered_cache& cache) : cache_{cache}, pools_{cache.pools()} {}

  void take_changes(pb::BlockEvents& batch) override {
    for (const auto& [tier, pool] : pools_)
      for (const auto& run : pool->take_changes())
        *batch.add_events() = to_proto(run, tier);
  }

  void list_blocks(pb::BlockEvents& batch) const override {
    for (const auto& [tier, pool] : pools_)
      if (pool->stored() > 0)
        *batch.add_events() = to_proto(block_run{.stored = true, .hashes = pool->contents()}, tier);
  }

  void describe(pb::WorkerStatus& status) const override {
    status.mutable_backlog()->set_free_blocks(pools_.front().second->free());
    auto& costs = *status.mutable_costs();
    costs.set_host_token(cache_.seconds_per_token(pb::HOST));
    costs.set_disk_token(cache_.seconds_per_token(pb::DISK));
    costs.set_peer_token(cache_.seconds_per_token(pb::PEER));
  }

private:
  const tiered_cache& cache_;
  std::vector<std::pair<pb::Tier, block_pool*>> pools_;
};

}  // namespace dynamo
