#pragma once

#include <string>

#include "actors/gateway/graph_view.hpp"
#include "actors/gateway/scaler.hpp"

namespace dynamo::openai {

/// The body of `GET /v1/graph`.
std::string describe_graph(const pb::GraphSpec& spec, const pb::Topology& topology, const replica_counts& wanted);

/// One of its `nodes`.
std::string describe_node(const node_view& node, const replica_counts& wanted);

}  // namespace dynamo::openai
