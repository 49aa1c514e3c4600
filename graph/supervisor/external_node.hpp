#pragma once

#include <functional>
#include <memory>

#include "actors/node.hpp"
#include "engine/ranks/rank_group.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

/// As `make_node`, for a worker or a diffusion node of an external engine. Of several hosts, this is the first.
absl::StatusOr<any_node> make_external_node(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                            pb::Replica& record, std::function<void(pb::Replica)> announce,
                                            const roster_exchange& exchange);

/// Runs the node's command on any other host, until it ends.
absl::Status run_engine_follower(const pb::Launch& launch, const roster_exchange& exchange);

}  // namespace dynamo
