#include "graph/file/ranks.hpp"

#include <algorithm>

#include "graph/supervisor/host_plan.hpp"

namespace dynamo::graph_file {
namespace {

constexpr int max_ranks = 1024;

/// Where the first of them that is not 1 was set. Null if all are.
const resolved_key* first_degree(const resolved_node& worker) {
  for (const auto* name : {"tensor_parallel", "data_parallel", "expert_parallel"})
    if (worker.key(name).content.number > 1)
      return &worker.key(name);
  return nullptr;
}

void overrule_default(resolved_node& node, std::string_view name, value content) {
  std::ranges::find(node.keys, name, &resolved_key::name)->content = std::move(content);
}

}  // namespace

absl::Status settle_ranks(resolved_node& node) {
  if (!node.runs_model() || node.spec.worker().engine() == pb::SIM)
    return absl::OkStatus();
  const auto* degree = node.is_worker() ? first_degree(node) : nullptr;
  if (!computes(node.spec))
    return degree == nullptr ? absl::OkStatus()
                             : invalid("{}: {} works only with the native and sim engines", node.place_of(degree->name),
                                       degree->name);
  const int ranks = shard_of(node.spec).ranks();
  node.spec.set_placement_is_auto(!node.key("placement").place && ranks == 1);
  if (node.is_worker() && ranks % hosts_of(node.spec) != 0)
    return invalid("{}: hosts {} does not divide the {} rank{} of {}, which are tensor_parallel times data_parallel",
                   node.place_of("hosts"), hosts_of(node.spec), ranks, ranks == 1 ? "" : "s", quote(node.spec.name()));
  if (ranks == 1 || degree == nullptr)
    return absl::OkStatus();
  if (ranks > max_ranks)
    return invalid("{}: a replica has at most {} ranks, not {}", node.place_of(degree->name), max_ranks, ranks);
  if (node.key("placement").place && node.spec.placement() == pb::THREAD)
    return invalid("{}: with {}, each rank is a process, so the placement cannot be thread", node.place_of("placement"),
                   degree->name);
  if (node.key("peer_weights").place && node.spec.worker().peer_weights())
    return invalid("{}: peer_weights does not work with {}; each rank reads the files or its own snapshot",
                   node.place_of("peer_weights"), degree->name);
  node.spec.set_placement(pb::PROCESS);
  node.spec.mutable_worker()->set_peer_weights(false);
  overrule_default(node, "placement", {"process", pb::PROCESS});
  overrule_default(node, "peer_weights", {"false", 0, value_type::boolean});
  return absl::OkStatus();
}

absl::Status check_ranks(const resolved_graph& graph) {
  const bool is_planned = std::ranges::any_of(graph.nodes, [](const resolved_node& node) {
    return node.spec.role() == pb::PLANNER && !node.spec.planner().advise_only();
  });
  for (const auto& node : graph.nodes) {
    const auto* degree = node.is_worker() && computes(node.spec) ? first_degree(node) : nullptr;
    if (degree == nullptr)
      continue;
    if (is_planned && hosts_of(node.spec) > 1)
      return invalid("{}: a planner cannot scale replicas that span hosts; give it advise_only",
                     node.place_of("hosts"));
    // What is wrong with the model itself, or with one that is not here yet, is reported at the start.
    const auto config =
        load_model_config(std::ranges::find(graph.models, node.spec.model(), &pb::Model::key)->source());
    if (config.ok())
      DYNAMO_RETURN_IF_ERROR(located(node.place_of(degree->name), check_shard(*config, shard_of(node.spec))));
  }
  return absl::OkStatus();
}

}  // namespace dynamo::graph_file
