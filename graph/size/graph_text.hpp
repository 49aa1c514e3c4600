/// A plan as a graph file.
#pragma once

#include <span>
#include <string>

#include "graph/size/estimate.hpp"

namespace dynamo::sizing {

/// Each of `comments` becomes one line at the top, whatever it holds.
std::string graph_text(const problem& given, const estimate& chosen, std::span<const std::string> comments);

/// The same with the engine that can be timed.
std::string trial_text(const problem& given, const estimate& chosen);

/// Such a text as the graph parser reads it, with the numbers of replicas in `part`, and ready for the simulator.
absl::StatusOr<pb::GraphSpec> read_back(const problem& given, const std::string& text, const plan& part);

}  // namespace dynamo::sizing
