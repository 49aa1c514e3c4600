/// The keys that spread a native worker over several processes.
#pragma once

#include "graph/file/validate.hpp"

namespace dynamo::graph_file {

/// Checks them against one another, and settles the defaults that follow from them and from the device.
absl::Status settle_ranks(resolved_node& node);

/// Checks them against the rest of the graph, and against each model that is a folder of this host.
absl::Status check_ranks(const resolved_graph& graph);

}  // namespace dynamo::graph_file
