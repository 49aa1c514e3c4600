#pragma once

#include <map>
#include <tuple>

#include "actors/node.hpp"
#include "engine/timing/step_fit.hpp"
#include "engine/timing/transfer_meter.hpp"

namespace dynamo {

/// A worker's cache, as routers are told of it.
class feed_source {
public:
  virtual ~feed_source() = default;

  /// These two add events: those since the last call, and one for all that it holds.
  virtual void take_changes(pb::BlockEvents& batch) = 0;
  virtual void list_blocks(pb::BlockEvents& batch) const = 0;

  /// Adds its free blocks, and what it knows of the costs of restoring.
  virtual void describe(pb::WorkerStatus& status) const = 0;
};

/// Tells every router the same story of a worker: its backlog, its measured costs and its numbered block events. That
/// is how routers share their views without talking to each other.
class router_feed {
public:
  router_feed(node_context& context, feed_source& cache, const step_fit& steps)
      : context_{context}, cache_{cache}, steps_{steps} {}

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
  feed_source& cache_;
  const step_fit& steps_;
  std::map<replica_id, bool> wants_snapshot_;  // For each router.
  std::uint64_t event_number_ = 0;
  std::tuple<int, int, double, int> reported_;
  transfer_meter imports_;
  time_point planners_due_;
  bool planners_saw_work_ = false;
};

}  // namespace dynamo
