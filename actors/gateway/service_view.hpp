#pragma once

#include <map>
#include <string>

#include "actors/route_map.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// What one gateway can do for each model under one topology. It never changes, so any thread may read it.
class service_view {
public:
  struct service {
    bool ready = false;                    ///< There is a path of ready replicas,
    bool usable = false;                   ///< or one that needs some that drain.
    bool may_come = false;                 ///< There is a ready one, or will be if the replicas that are expected come.
    bool sleeps = false;                   ///< That takes a planner to start a replica first.
    bool wakes = false;                    ///< It has done so, and the replica is not ready yet.
    bool complete = false;                 ///< No worker node is awaited.
    std::int64_t max_prompt_tokens = 0;    ///< Of the route with the largest pools.
    const pb::KvFormat* format = nullptr;  ///< Of some worker.
  };

  service_view() = default;
  service_view(const topology& members, replica_id gateway);

  const topology& members() const { return map_.members(); }
  service of(const std::string& model) const;
  absl::Status no_path(const std::string& model) const { return map_.no_path(model); }

  /// Whether a new sequence is to be taken on.
  absl::Status check(const pb::Sequence& sequence) const;

  /// Stages, then a router. Replicas take turns as `turn` counts up. Empty if the model has no usable path.
  std::vector<replica_id> choose_path(const std::string& model, std::size_t turn) const;

private:
  absl::Status check_pin(replica_id worker, pb::Role role, const std::string& model) const;

  route_map map_;
  const pb::Replica* self_ = nullptr;
  std::map<std::string, service> services_;
};

}  // namespace dynamo
