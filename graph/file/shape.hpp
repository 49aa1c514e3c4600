#pragma once

#include "base/status.hpp"
#include "graph/file/validate.hpp"

namespace dynamo::graph_file {

/// The rules that span nodes: which must exist, and how they may be joined.
absl::Status check_shape(const resolved_graph& graph);

/// The rules that need the models too: what joined workers agree on, and that no request can avoid a stage.
absl::Status check_routes(const resolved_graph& graph);

}  // namespace dynamo::graph_file
