#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/status.hpp"
#include "graph/file/validate.hpp"

namespace dynamo::graph_file {

/// Lists the models of a graph that has workers, gives each worker the key of its own, and fills in every
/// `served_name`.
absl::Status resolve_models(const std::optional<setting>& graph_model, resolved_graph& graph);

/// What the key of a model was made from, for the log. It may come from another host.
std::string describe_model(std::string_view key);

}  // namespace dynamo::graph_file
