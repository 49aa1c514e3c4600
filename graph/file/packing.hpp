/// The key `topology`, of a graph or a node.
#pragma once

#include <string_view>

#include "graph/file/validate.hpp"

namespace dynamo::graph_file {

/// As a graph file and Grove spell it.
std::string_view domain_name(pb::Packing::Domain domain);

/// "rack" or "prefer rack", for `packing_of`.
absl::StatusOr<value> packing_wish(const setting& written);
pb::Packing packing_of(const value& wish);

absl::Status resolve_packing(const std::optional<setting>& of_graph, resolved_graph& graph);

}  // namespace dynamo::graph_file
