#pragma once

#include <map>
#include <tuple>

#include "actors/node.hpp"
#include "engine/kv/block_pool.hpp"
#include "engine/timing/step_fit.hpp"

namespace dynamo {

/// Tells every router the same story of a worker: its backlog, its measured costs and its numbered block events. That
/// is how routers share their views without talking to each other.
class router_feed {
public:
  router_feed(node_context& context, block_pool& pool) : context_{context}, pool_{pool} {}

  void on_topology();
  void on_snapshot_wanted(replica_id router);

  void add_step(const step_work& work, time_point::duration took);
  void add_transfer(int tokens, time_point::duration took);

  /// Completes `statuses`, which hold each router's own news, and sends them. Other routers get one if much has
  /// changed.
  void flush(const backlog& on_hand, std::map<replica_id, pb::WorkerStatus> statuses);

private:
  void describe(const backlog& on_hand, pb::WorkerStatus& status) const;

  node_context& context_;
  block_pool& pool_;
  std::map<replica_id, bool> wants_snapshot_;  // For each router.
  std::uint64_t event_number_ = 0;
  std::tuple<int, int, double> reported_;
  step_fit steps_;
  double transfer_seconds_ = 0;  // These two are sums that fade.
  double transfer_tokens_ = 0;
  time_point last_transfer_;
};

}  // namespace dynamo
