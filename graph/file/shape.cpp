#include "graph/file/shape.hpp"

#include "actors/topology.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <utility>

namespace dynamo::graph_file {
namespace {

constexpr std::string_view same_engine = "all workers of a model need the same engine";

absl::Status check_members(const resolved_graph& graph) {
  for (const auto& [role, kind] : {std::pair{pb::GATEWAY, "gateway"}, {pb::ROUTER, "router"}, {pb::DECODE, "decode"}}) {
    if (std::ranges::count(graph.nodes, role, [](const resolved_node& node) { return node.spec.role(); }) == 0 &&
        (role == pb::GATEWAY || std::ranges::none_of(graph.nodes, &resolved_node::takes_jobs)))
      return invalid("{}: the graph needs a node of kind {}", graph.place, kind);
  }
  for (const auto& node : graph.nodes) {
    if (node.is_gateway() && node.spec.replicas() != 1)
      return invalid(
          "{}: a gateway has exactly 1 replica; for more, add a second gateway node, or run this one on "
          "another host too",
          node.place_of("replicas"));
    if (node.is_gateway() && node.spec.placement() != pb::THREAD)
      return invalid("{}: the gateway runs in the main process, so its placement must be thread",
                     node.place_of("placement"));
  }
  return absl::OkStatus();
}

/// Why `from` may not lead to `to`, or nothing if it may.
std::optional<std::string_view> objection(pb::Role from, pb::Role to) {
  if (from == pb::PLANNER || to == pb::PLANNER)
    return "no request passes through a planner, so it has no edges";
  if (from == pb::DECODE)
    return "a request ends at a decode node";
  if (from == pb::DIFFUSION)
    return "a request ends at a diffusion node";
  if (takes_jobs(to) && (from == pb::GATEWAY || from == pb::ROUTER))
    return std::nullopt;
  if (takes_jobs(to))
    return to == pb::DIFFUSION ? "a diffusion node follows a gateway or a router"
                               : "an encode node follows a gateway or a router";
  if (from == pb::PREFILL && to != pb::DECODE)
    return "a prefill node leads to a decode node";
  if (from == pb::ENCODE && to != pb::PREFILL && to != pb::DECODE)
    return "an encode node leads to a prefill or decode node";
  if (from == pb::ROUTER && to != pb::ENCODE && to != pb::PREFILL && to != pb::DECODE)
    return "the router leads to an encode, prefill or decode node";
  if ((from == pb::GATEWAY || from == pb::STAGE) && to != pb::STAGE && to != pb::ROUTER)
    return "a request goes from the gateway, through any registered stages, to the router";
  return std::nullopt;
}

absl::Status check_edges(const resolved_graph& graph) {
  for (const auto& edge : graph.edges) {
    const auto& from = graph.nodes[edge.from].spec;
    const auto& to = graph.nodes[edge.to].spec;
    if (const auto reason = objection(from.role(), to.role()))
      return invalid("{}: the edge {} -> {} is not allowed: {}", edge.place, from.name(), to.name(), *reason);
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
  walk from_gateways{graph};
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    if (graph.nodes[index].is_gateway())
      DYNAMO_RETURN_IF_ERROR(from_gateways.visit(index));
  }
  DYNAMO_RETURN_IF_ERROR(check_edges(graph));
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const auto& node = graph.nodes[index];
    if (!from_gateways.reached(index) && node.spec.role() != pb::PLANNER)
      return invalid("{}: no edges lead from the gateway to the node {}", node.place, quote(node.spec.name()));
  }
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const auto& node = graph.nodes[index];
    const auto role = node.spec.role();
    if (role != pb::DECODE && !takes_jobs(role) && role != pb::PLANNER &&
        std::ranges::count(graph.edges, index, &resolved_edge::from) == 0)
      return invalid("{}: the node {} needs an edge to a {} node", node.place, quote(node.spec.name()),
                     node.runs_model() || role == pb::ROUTER ? "decode" : "router");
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

absl::Status check_transfers(const resolved_graph& graph) {
  for (const auto& edge : graph.edges) {
    const auto& from = graph.nodes[edge.from];
    const auto& to = graph.nodes[edge.to];
    if (from.spec.worker().quantizes() != to.spec.worker().quantizes() && from.runs_model() && to.runs_model())
      return invalid("{}: only one of {} and {} has 'quantize: int8'; they need the same weights", edge.place,
                     quote(from.spec.name()), quote(to.spec.name()));
    if (from.spec.role() != pb::PREFILL)
      continue;
    DYNAMO_RETURN_IF_ERROR(check_agreement(from, to, "engine", same_engine));
    if (from.spec.model() != to.spec.model())
      return invalid("{}: the edge {} -> {} joins the models {} and {}; both nodes need the same model and served_name",
                     edge.place, from.spec.name(), to.spec.name(), quote(from.key("served_name").content.text),
                     quote(to.key("served_name").content.text));
    for (const auto* key : {"block_size", "kv_dtype"})
      if (from.find(key) != nullptr)
        DYNAMO_RETURN_IF_ERROR(check_agreement(from, to, key, "they must agree to exchange KV blocks"));
  }
  return absl::OkStatus();
}

absl::Status check_engines(const resolved_graph& graph) {
  std::map<std::string_view, const resolved_node*> first_workers;
  for (const auto& node : graph.nodes) {
    if (!node.runs_model())
      continue;
    const auto& first = *first_workers.emplace(node.spec.model(), &node).first->second;
    DYNAMO_RETURN_IF_ERROR(check_agreement(first, node, "engine", same_engine));
  }
  return absl::OkStatus();
}

/// A stage that seemed to guard a diffusion node would never see its prompts.
absl::Status check_unstaged(const resolved_graph& graph) {
  for (const auto& edge : graph.edges)
    for (const auto& before : graph.edges)
      if (graph.nodes[edge.to].takes_jobs() && before.to == edge.from &&
          graph.nodes[before.from].spec.role() == pb::STAGE)
        return invalid("{}: stages see only requests for text, so {} cannot lie behind {}; join it to the gateway",
                       edge.place, quote(graph.nodes[edge.to].spec.name()),
                       quote(graph.nodes[before.from].spec.name()));
  return absl::OkStatus();
}

/// Finds the stages between each node and the workers of one model, and fails if they depend on the way taken.
class stage_walk {
public:
  stage_walk(const resolved_graph& graph, const pb::Model& model) : graph_{graph}, model_{model} {}

  absl::Status visit(std::size_t node) {
    if (!visited_.insert(node).second)
      return absl::OkStatus();
    const auto& spec = graph_.nodes[node].spec;
    if (spec.has_worker()) {
      if (spec.model() == model_.key())
        stages_[node] = {};
      return absl::OkStatus();
    }
    for (const auto& edge : graph_.edges) {
      if (edge.from == node)
        DYNAMO_RETURN_IF_ERROR(follow(edge));
    }
    if (const auto found = stages_.find(node); found != stages_.end() && spec.role() == pb::STAGE)
      found->second.insert(spec.name());
    return absl::OkStatus();
  }

private:
  absl::Status follow(const resolved_edge& edge) {
    DYNAMO_RETURN_IF_ERROR(visit(edge.to));
    const auto ahead = stages_.find(edge.to);
    if (ahead == stages_.end())
      return absl::OkStatus();
    const auto& earlier = stages_.emplace(edge.from, ahead->second).first->second;
    names avoidable;
    std::ranges::set_symmetric_difference(earlier, ahead->second, std::back_inserter(avoidable));
    if (avoidable.empty())
      return absl::OkStatus();
    return invalid(
        "{}: a request for the model {} could avoid the stage {}; every way from {} to a model's workers "
        "must pass the same stages",
        edge.place, quote(model_.name()), quote(avoidable.front()), quote(graph_.nodes[edge.from].spec.name()));
  }

  const resolved_graph& graph_;
  const pb::Model& model_;
  std::set<std::size_t> visited_;
  std::map<std::size_t, std::set<std::string_view>> stages_;  // Only for nodes that lead to the model.
};

}  // namespace

absl::Status check_shape(const resolved_graph& graph) {
  DYNAMO_RETURN_IF_ERROR(check_members(graph));
  return check_paths(graph);
}

absl::Status check_routes(const resolved_graph& graph) {
  DYNAMO_RETURN_IF_ERROR(check_engines(graph));
  DYNAMO_RETURN_IF_ERROR(check_transfers(graph));
  DYNAMO_RETURN_IF_ERROR(check_unstaged(graph));
  for (const auto& model : graph.models) {
    stage_walk stages{graph, model};
    for (std::size_t node = 0; node < graph.nodes.size(); ++node)
      DYNAMO_RETURN_IF_ERROR(stages.visit(node));
  }
  return absl::OkStatus();
}

}  // namespace dynamo::graph_file
