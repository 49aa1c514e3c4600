#pragma once

#include <set>
#include <string>

#include "base/status.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// A model that diffusion nodes or embedders serve, with those of them that a gateway's edges lead to.
struct media_model {
  std::string name;
  std::set<std::string> nodes;
  pb::Role role = pb::DIFFUSION;

  bool runs_on(const pb::Replica& replica) const {
    return replica.role() == role && replica.model() == name && nodes.contains(replica.node());
  }

  /// Why not, unless a replica is ready or, with `or_soon`, on its way.
  absl::Status is_served(const pb::Topology& members, bool or_soon) const;
};

}  // namespace dynamo
