#pragma once

#include <span>
#include <stop_token>

#include "base/status.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// Sets the folder of each model that the `local` nodes need, and downloads no more of it than they do. In a
/// cluster, weights that a peer may give are left to the workers, and a model that nothing else needs may stay unfound.
absl::Status find_models(pb::GraphSpec& graph, std::span<const pb::NodeSpec* const> local, bool in_cluster,
                         std::stop_token stop);

}  // namespace dynamo
