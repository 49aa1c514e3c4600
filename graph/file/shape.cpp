#include "graph/file/shape.hpp"

#include <algorithm>
#include <utility>

namespace dynamo::graph_file {
namespace {

std::vector<const resolved_node*> nodes_of(const resolved_graph& graph, pb::Role role) {
  std::vector<const resolved_node*> found;
  for (const auto& node : graph.nodes) {
    if (node.spec.role() == role)
      found.push_back(&node);
  }
  return found;
}

absl::Status check_members(const resolved_graph& graph) {
  for (const auto& [role, kind] : {std::pair{pb::GATEWAY, "gateway"}, {pb::ROUTER, "router"}, {pb::DECODE, "decode"}}) {
    const auto found = nodes_of(graph, role);
    if (found.empty())
      return invalid("{}: the graph needs a node of kind {}", graph.place, kind);
    if (found.size() > 1 && role != pb::DECODE)
      return located(found[1]->place, unsupported(fmt::format("a second {} node", kind)));
  }
  const auto& gateway = *nodes_of(graph, pb::GATEWAY).front();
  if (gateway.spec.replicas() != 1)
    return located(gateway.place_of("replicas"), unsupported("more than one replica of the gateway"));
  if (gateway.spec.placement() != pb::THREAD)
    return invalid("{}: the gateway runs in the main process, so its placement must be thread",
                   gateway.place_of("placement"));
  return absl::OkStatus();
}

/// Why `from` may not lead to `to`, or nothing if it may.
std::optional<std::string_view> objection(pb::Role from, pb::Role to) {
  if (from == pb::DECODE)
    return "a request ends at a decode node";
  if (from == pb::PREFILL && to != pb::DECODE)
    return "a prefill node leads to a decode node";
  if (from == pb::ROUTER && to != pb::PREFILL && to != pb::DECODE)
    return "the router leads to a prefill or decode node";
  if ((from == pb::GATEWAY || from == pb::STAGE) && to != pb::STAGE && to != pb::ROUTER)
    return "a request goes from the gateway, through any registered stages, to the router";
  return std::nullopt;
}

absl::Status check_edges(const resolved_graph& graph) {
  std::vector<const resolved_edge*> exits(graph.nodes.size());
  for (const auto& edge : graph.edges) {
    const auto& from = graph.nodes[edge.from].spec;
    const auto& to = graph.nodes[edge.to].spec;
    if (const auto reason = objection(from.role(), to.role()))
      return invalid("{}: the edge {} -> {} is not allowed: {}", edge.place, from.name(), to.name(), *reason);
    const auto* earlier = std::exchange(exits[edge.from], &edge);
    if (earlier != nullptr && (from.role() == pb::GATEWAY || from.role() == pb::STAGE))
      return invalid("{}: {} already leads to {}, and the way to the router must be a single chain", edge.place,
                     quote(from.name()), quote(graph.nodes[earlier->to].spec.name()));
  }
  return absl::OkStatus();
}

/// A depth-first walk that finds cycles and marks what it reaches.
class walk {
public:
  explicit walk(const resolved_graph& graph) : graph_{graph}, reached_(graph.nodes.size()) {}

  absl::Status visit(std::size_t node) {
    reached_[node] = true;
    path_.push_back(node);
    for (const auto& edge : graph_.edges) {
      if (edge.from != node)
        continue;
      if (std::ranges::find(path_, edge.to) != path_.end())
        return invalid("{}: the edges form a cycle: {}", edge.place, cycle_to(edge.to));
      if (!reached_[edge.to])
        DYNAMO_RETURN_IF_ERROR(visit(edge.to));
    }
    path_.pop_back();
    return absl::OkStatus();
  }

  bool reached(std::size_t node) const { return reached_[node]; }

private:
  std::string cycle_to(std::size_t start) const {
    std::string text;
    for (auto step = std::ranges::find(path_, start); step != path_.end(); ++step)
      text += graph_.nodes[*step].spec.name() + " -> ";
    return text + graph_.nodes[start].spec.name();
  }

  const resolved_graph& graph_;
  std::vector<bool> reached_;
  std::vector<std::size_t> path_;
};

absl::Status check_paths(const resolved_graph& graph) {
  walk from_gateway{graph};
  const auto gateway = nodes_of(graph, pb::GATEWAY).front() - graph.nodes.data();
  DYNAMO_RETURN_IF_ERROR(from_gateway.visit(static_cast<std::size_t>(gateway)));
  DYNAMO_RETURN_IF_ERROR(check_edges(graph));
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const auto& node = graph.nodes[index];
    if (!from_gateway.reached(index))
      return invalid("{}: no edges lead from the gateway to the node {}", node.place, quote(node.spec.name()));
    if (node.spec.role() == pb::PREFILL && std::ranges::count(graph.edges, index, &resolved_edge::from) == 0)
      return invalid("{}: the node {} needs an edge to a decode node", node.place, quote(node.spec.name()));
  }
  return absl::OkStatus();
}

absl::Status check_agreement(const resolved_node& a, const resolved_node& b, std::string_view key,
                             std::string_view reason) {
  if (a.key(key).content.text == b.key(key).content.text)
    return absl::OkStatus();
  return invalid("{}: {} has {} {} but {} has {}; {}", (b.key(key).place ? b : a).place_of(key), quote(a.spec.name()),
                 key, a.key(key).content.text, quote(b.spec.name()), b.key(key).content.text, reason);
}

absl::Status check_workers(const resolved_graph& graph) {
  const auto& first = *std::ranges::find_if(graph.nodes, &resolved_node::is_worker);
  for (const auto& node : graph.nodes) {
    if (node.is_worker())
      DYNAMO_RETURN_IF_ERROR(check_agreement(first, node, "engine", "all workers need the same engine"));
  }
  for (const auto& edge : graph.edges) {
    if (graph.nodes[edge.from].spec.role() != pb::PREFILL)
      continue;
    for (const auto* key : {"block_size", "kv_dtype"})
      DYNAMO_RETURN_IF_ERROR(
          check_agreement(graph.nodes[edge.from], graph.nodes[edge.to], key, "they must agree to exchange KV blocks"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status check_shape(const resolved_graph& graph) {
  DYNAMO_RETURN_IF_ERROR(check_members(graph));
  DYNAMO_RETURN_IF_ERROR(check_paths(graph));
  return check_workers(graph);
}

}  // namespace dynamo::graph_file
