#pragma once

#include <vector>

#include "transport/proto/graph.pb.h"

namespace dynamo {

/// The edges that sequences travel along. They do not pass through an encode node, which workers turn to for
/// embeddings, so each way through one is an edge from the router to the worker.
std::vector<pb::Edge> direct_edges(const pb::GraphSpec& graph);

}  // namespace dynamo
