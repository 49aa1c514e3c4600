#include "actors/direct_edges.hpp"

#include <algorithm>
#include <string>

namespace dynamo {

std::vector<pb::Edge> direct_edges(const pb::GraphSpec& graph) {
  const auto encodes = [&](const std::string& name) {
    return std::any_of(graph.nodes().begin(), graph.nodes().end(),
                       [&](const pb::NodeSpec& node) { return node.role() == pb::ENCODE && node.name() == name; });
  };
  std::vector<pb::Edge> edges;
  const auto add = [&](const std::string& from, const std::string& to) {
    if (std::ranges::any_of(edges, [&](const pb::Edge& edge) { return edge.from() == from && edge.to() == to; }))
      return;
    edges.emplace_back().set_from(from);
    edges.back().set_to(to);
  };
  for (const auto& edge : graph.edges()) {
    if (encodes(edge.to())) {
      for (const auto& onward : graph.edges())
        if (onward.from() == edge.to())
          add(edge.from(), onward.to());
    } else if (!encodes(edge.from())) {
      add(edge.from(), edge.to());
    }
  }
  return edges;
}

}  // namespace dynamo
