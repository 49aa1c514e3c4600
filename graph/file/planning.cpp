#include "graph/file/planning.hpp"

#include <algorithm>
#include <limits>

#include "graph/supervisor/host_plan.hpp"

namespace dynamo::graph_file {
namespace {

/// A planner that is given no bound at all must not fill the host with workers.
constexpr std::uint32_t unbudgeted_replicas = 8;

/// Null if the graph has none.
absl::StatusOr<resolved_node*> find_planner(resolved_graph& graph) {
  resolved_node* planner = nullptr;
  for (auto& node : graph.nodes) {
    if (node.spec.role() != pb::PLANNER)
      continue;
    if (planner != nullptr)
      return invalid("{}: a graph has at most one planner, and {} is one already", node.place,
                     quote(planner->spec.name()));
    if (node.spec.replicas() > 1)
      return invalid("{}: a planner has 1 replica, or 0 to turn it off; for a standby, run it on another host too",
                     node.place_of("replicas"));
    if (node.spec.placement() != pb::THREAD)
      return invalid("{}: the planner runs in the main process, so its placement must be thread",
                     node.place_of("placement"));
    planner = &node;
  }
  return planner;
}

absl::Status check_first_count(const resolved_node& worker) {
  const auto& spec = worker.spec;
  if (spec.replicas() > spec.max_replicas())
    return invalid("{}: {} starts with {} replicas, which is more than its max_replicas of {}",
                   worker.place_of("replicas"), quote(spec.name()), spec.replicas(), spec.max_replicas());
  if (worker.key("replicas").place && worker.key("min_replicas").place && spec.replicas() < spec.min_replicas())
    return invalid("{}: {} starts with {} replicas, which is fewer than its min_replicas of {}",
                   worker.place_of("replicas"), quote(spec.name()), spec.replicas(), spec.min_replicas());
  return absl::OkStatus();
}

/// Every pool must be able to have a replica at once, or a request that wakes them all could never be served.
absl::Status check_budget(const resolved_graph& graph, const resolved_node& planner, bool acts) {
  std::uint64_t least = 0;
  std::uint64_t first = 0;
  for (const auto& node : graph.nodes) {
    if (!node.runs_model())
      continue;
    least += std::uint64_t{gpus_of(node.spec)} * std::max(node.spec.min_replicas(), 1U);
    first += std::uint64_t{gpus_of(node.spec)} * node.spec.replicas();
  }
  const auto budget = planner.spec.planner().gpu_budget();
  if (budget < least)
    return invalid(
        "{}: a gpu_budget of {} is less than the {} that the workers need, each node at its min_replicas and with at "
        "least one replica",
        planner.place_of("gpu_budget"), budget, least);
  if (acts && budget < first)
    return invalid("{}: a gpu_budget of {} is less than the {} that the workers start with; lower their replicas",
                   planner.place_of("gpu_budget"), budget, first);
  return absl::OkStatus();
}

}  // namespace

absl::Status resolve_planning(resolved_graph& graph) {
  DYNAMO_ASSIGN_OR_RETURN(auto* planner, find_planner(graph));
  const bool has_budget = planner != nullptr && planner->spec.planner().gpu_budget() > 0;
  const bool acts = planner != nullptr && planner->spec.replicas() > 0 && !planner->spec.planner().advise_only();
  for (auto& node : graph.nodes) {
    auto& spec = node.spec;
    if (!node.runs_model())
      continue;
    if (spec.max_replicas() == 0)
      spec.set_max_replicas(has_budget ? max_replicas
                                       : std::max({unbudgeted_replicas, spec.replicas(), spec.min_replicas()}));
    if (spec.min_replicas() > spec.max_replicas())
      return invalid("{}: {} has a min_replicas of {}, which is more than its max_replicas of {}",
                     node.place_of("min_replicas"), quote(spec.name()), spec.min_replicas(), spec.max_replicas());
    if (acts)
      DYNAMO_RETURN_IF_ERROR(check_first_count(node));
  }
  if (has_budget)
    return check_budget(graph, *planner, acts);
  if (planner != nullptr)
    planner->spec.mutable_planner()->set_gpu_budget(std::numeric_limits<std::int32_t>::max());
  return absl::OkStatus();
}

}  // namespace dynamo::graph_file
