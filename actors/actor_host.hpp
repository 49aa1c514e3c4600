#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "actors/node.hpp"
#include "base/status.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

/// Runs this process's replicas as typed CAF actors, and connects them to those of other processes. No other file
/// includes CAF. Thread-safe.
class actor_host {
public:
  /// Gets `ready` and `failed`, on the actor's thread.
  using event_sink = std::function<void(pb::ToSupervisor)>;
  using node_factory = std::function<absl::StatusOr<any_node>(std::shared_ptr<node_context>)>;

  /// With `networked`, each actor is published on a loopback port. The scheduler gets a spare thread for each of the
  /// `blocking_replicas`, whose handlers may block.
  actor_host(bool networked, std::size_t blocking_replicas);

  /// Stops every replica.
  ~actor_host();

  /// Calls `make`, which may take long, and starts the actor. Returns its port, or 0.
  absl::StatusOr<std::uint16_t> start(replica_id id, const node_factory& make, event_sink events);

  /// Gives the replicas here a new topology, and stops those that it no longer lists.
  void update(const pb::Topology& members);

private:
  struct state;
  std::unique_ptr<state> state_;
};

}  // namespace dynamo
