#pragma once

#include <memory>

#include "engine/kv/rank_transports.hpp"
#include "engine/kv/transfer.hpp"

namespace dynamo {

/// The host tier's medium for a pool that is on a GPU, or in several processes: the replica reads from itself.
/// The transports must end before the memory does.
absl::StatusOr<std::unique_ptr<block_medium>> make_transport_medium(replica_id self, const kv_layout& kv,
                                                                    rank_transports& transports);

}  // namespace dynamo
