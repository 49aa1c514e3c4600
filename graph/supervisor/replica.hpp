#pragma once

#include "actors/host/actor_host.hpp"
#include "engine/ranks/rank_group.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

/// Builds a replica in this process and starts its actor, which for a worker means loading the model. `events` gets
/// `started` or `failed` before this returns, and later the whole record of a worker that was unfinished.
/// `make_resident` is used for a gateway or a planner, and `exchange` for the first of several ranks.
void start_replica(const actor_host::starter& start, const pb::Launch& launch, const actor_host::event_sink& events,
                   const actor_host::node_factory& make_resident = {}, const roster_exchange& exchange = {});

/// Sends the log to stderr, and takes SIGHUP back from UCX. Only the first call does anything.
void prepare_process();

/// Each stream and each link takes descriptors, and the usual soft limit is 1,024.
void raise_descriptor_limit();

}  // namespace dynamo
