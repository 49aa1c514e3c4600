#pragma once

#include "base/status.hpp"
#include "graph/file/validate.hpp"

namespace dynamo::graph_file {

/// The rules that span nodes: which must exist, how they may be joined, and what they must agree on.
absl::Status check_shape(const resolved_graph& graph);

}  // namespace dynamo::graph_file
