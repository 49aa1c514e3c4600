#pragma once

#include <absl/container/flat_hash_map.h>

#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "actors/node.hpp"
#include "graph/sim/virtual_clock.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo::sim {

/// Stands in for CAF and the links: every replica sees the same topology, and messages take no time.
class virtual_network {
public:
  using event_sink = std::function<void(replica_id, const pb::ToSupervisor&)>;

  virtual_network(virtual_clock& clock, event_sink to_supervisor);
  virtual_network(const virtual_network&) = delete;
  virtual_network& operator=(const virtual_network&) = delete;
  ~virtual_network();

  /// A replica is made with its context, and then started. It runs once a topology lists it.
  std::shared_ptr<node_context> open(replica_id id);
  void start(replica_id id, any_node logic);

  /// From now on it hears and does nothing. An unknown id is ignored.
  void end(replica_id id);

  void publish(const topology& members);

  /// Runs what has been sent and posted, and all that follows from it at the same moment.
  void deliver();

private:
  class endpoint;
  struct delivery {
    endpoint* to = nullptr;
    std::variant<std::function<void()>, pb::ToGateway, pb::ToRouter, pb::ToWorker> content;
  };

  virtual_clock& clock_;
  event_sink to_supervisor_;
  std::vector<std::shared_ptr<endpoint>> endpoints_;  // Those that have ended too, since timers point to them.
  absl::flat_hash_map<replica_id, endpoint*> opened_;
  absl::flat_hash_map<replica_id, endpoint*> live_;  // Of those, the ones that a topology has listed.
  std::vector<delivery> queued_;
  std::vector<delivery> running_;
  sequence_id last_id_ = 0;
};

}  // namespace dynamo::sim
