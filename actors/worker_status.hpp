/// The parts of a worker's status, on the wire and off it.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "engine/kv/block_chain.hpp"
#include "engine/timing/work.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

/// The hashes of the full blocks before the one with the last token, whose logits are needed.
block_chain hash_blocks(const pb::Sequence& sequence, const pb::KvFormat& format);

std::string pack_hashes(std::span<const block_hash> hashes);
block_chain unpack_hashes(std::string_view bytes);

pb::BlockEvent to_proto(const block_run& run, pb::Tier tier = pb::DEVICE);
block_run from_proto(const pb::BlockEvent& event);

pb::Backlog to_proto(const backlog& on_hand);
backlog from_proto(const pb::Backlog& on_hand);

pb::StepCosts to_proto(const step_costs& costs);

}  // namespace dynamo
