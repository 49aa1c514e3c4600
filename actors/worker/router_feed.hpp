#pragma once

#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "actors/node.hpp"
#include "engine/kv/tiers/tiered_cache.hpp"
#include "engine/timing/step_fit.hpp"

namespace dynamo {

/// Tells every router the same story of a worker: its backlog, its measured costs and its numbered block events. That
/// is how routers share their views without talking to each other.
class router_feed {
public:
  router_feed(node_context& context, tiered_cache& cache, const step_fit& steps)
      : context_{context}, cache_{cache}, pools_{cache.pools()}, steps_{steps} {}

  void on_topology();
  void on_snapshot_wanted(replica_id router);

  void add_transfer(int tokens, time_point::duration took) { imports_.add(tokens, took, context_.now()); }

  /// Completes `statuses`, which hold each router's own news, and sends them. Other routers get one if much has
  /// changed.
  void flush(const backlog& on_hand, std::map<replica_id, pb::WorkerStatus> statuses);

private:
  pb::WorkerStatus describe(const backlog& on_hand) const;
  void tell_planners(const backlog& on_hand);
  pb::BlockEvents take_changes();
  pb::BlockEvents snapshot() const;

  node_context& context_;
  const tiered_cache& cache_;
  std::vector<std::pair<pb::Tier, block_pool*>> pools_;
  const step_fit& steps_;
  std::map<replica_id, bool> wants_snapshot_;  // For each router.
  std::uint64_t event_number_ = 0;
  std::tuple<int, int, double, int> reported_;
  transfer_meter imports_;
  time_point planners_due_;
  bool planners_saw_work_ = false;
};

}  // namespace dynamo
