#pragma once

#include "transport/proto/graph.pb.h"

namespace dynamo {

/// A worker that is listed early, so that it can get or give weights. It has links, but a topology has it among the
/// expected replicas and not among the members, and it exchanges no messages but those about weights.
inline bool is_unfinished(const pb::Replica& replica) {
  return !replica.weights_key().empty() && !replica.has_kv_format();
}

}  // namespace dynamo
