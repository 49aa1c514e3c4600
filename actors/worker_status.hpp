/// The parts of a worker's status, on the wire and off it.
#pragma once

#include "engine/kv/block_pool.hpp"
#include "engine/timing/work.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

pb::BlockEvent to_proto(const block_run& run);
block_run from_proto(const pb::BlockEvent& event);

pb::Backlog to_proto(const backlog& on_hand);
backlog from_proto(const pb::Backlog& on_hand);

pb::StepCosts to_proto(const step_costs& costs);

}  // namespace dynamo
