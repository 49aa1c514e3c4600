#pragma once

#include <span>
#include <stop_token>

#include "base/status.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// Sets the folder of each model that the `local` nodes need, and downloads no more of it than they do.
absl::Status find_models(pb::GraphSpec& graph, std::span<const pb::NodeSpec* const> local, std::stop_token stop);

}  // namespace dynamo
