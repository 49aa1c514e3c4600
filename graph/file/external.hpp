/// The keys of a node that fronts servers of another engine.
#pragma once

#include "graph/file/validate.hpp"

namespace dynamo::graph_file {

/// These two are for `items_of`.
absl::StatusOr<value> server_urls(const setting& written);
absl::StatusOr<value> event_endpoints(const setting& written);

/// For `shell_words`.
absl::StatusOr<value> command_line(const setting& written);

/// Checks those keys against each other, and settles the defaults that follow from them.
absl::Status settle_external(resolved_node& node);

/// Checks what the edges ask of external engines.
absl::Status check_external(const resolved_graph& graph);

}  // namespace dynamo::graph_file
