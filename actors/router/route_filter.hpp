#pragma once

#include <absl/container/flat_hash_map.h>

#include <map>
#include <string>
#include <vector>

#include "actors/route_map.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

/// The ways that a job may take, whatever the load.
struct open_routes {
  std::vector<worker_route> routes;
  replica_id only_prefill = 0;  ///< These two are 0 if any worker of a route's group will do.
  replica_id only_decode = 0;
  bool moves = false;  ///< `only_prefill` is a draining worker that holds the job's KV.
};

/// Narrows a router's routes down by a job's model, its pins, the place of its KV and its size.
class route_filter {
public:
  route_filter() = default;
  route_filter(const topology& members, replica_id router);

  const route_map& map() const { return map_; }

  /// kUnavailable if there are none for now, kInvalidArgument if no edges join the workers that it is pinned to.
  absl::StatusOr<open_routes> routes_for(const pb::Job& job) const;

  /// The way back to the draining worker that a job is moving from.
  open_routes stay(const pb::Job& job) const;

private:
  const replica_group* group_of(replica_id worker) const;
  absl::Status apply_pins(const pb::Sequence& sequence, open_routes& open) const;
  bool apply_move(const pb::Job& job, open_routes& open) const;
  absl::Status apply_size(const pb::Job& job, std::vector<worker_route>& routes) const;

  route_map map_;
  std::map<std::string, std::vector<worker_route>> by_model_;
  absl::flat_hash_map<replica_id, const replica_group*> groups_;
};

}  // namespace dynamo
