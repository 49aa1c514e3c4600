#pragma once

#include <functional>
#include <memory>

#include "actors/node.hpp"
#include "engine/ranks/rank_group.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

/// As `make_node`, for a worker or an encoder of the native engine. Of several ranks, this is the first.
absl::StatusOr<any_node> make_native_worker(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                            pb::Replica& record, std::function<void(pb::Replica)> announce,
                                            const roster_exchange& exchange);

/// Loads any other rank, and runs it until it fails.
absl::Status run_follower(const pb::Launch& launch, const roster_exchange& exchange);

}  // namespace dynamo
