#pragma once

#include "graph/file/validate.hpp"

namespace dynamo::graph_file {

/// Checks the planner and the bounds that the workers set it, and puts numbers in the place of each `auto`.
absl::Status resolve_planning(resolved_graph& graph);

}  // namespace dynamo::graph_file
