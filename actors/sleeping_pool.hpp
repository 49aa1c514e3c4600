#pragma once

#include "transport/proto/graph.pb.h"

namespace dynamo {

/// Stands among a topology's expected replicas for a worker node that a planner wakes on demand: from the time that it
/// is to have no replica, until the next one serves or has failed to start. It is no replica, so its id is 0.
inline pb::Replica sleeping_pool(const pb::NodeSpec& node) {
  pb::Replica sign;
  sign.set_node(node.name());
  sign.set_role(node.role());
  sign.set_model(node.model());
  sign.set_pid(-1);
  return sign;
}

inline bool is_sleeping_pool(const pb::Replica& expected) {
  return expected.pid() < 0;
}

}  // namespace dynamo
