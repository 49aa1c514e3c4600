#include "graph/file/ranks.hpp"

#include <algorithm>

#include "actors/topology.hpp"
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

/// One process on each host launches the engine, which starts its ranks itself.
absl::Status settle_external_ranks(resolved_node& node) {
  const auto hosts = hosts_of(node.spec);
  if (hosts == 1)
    return absl::OkStatus();
  if (gpus_of(node.spec) % hosts != 0)
    return invalid("{}: hosts {} does not divide the {} ranks of {}", node.place_of("hosts"), hosts, gpus_of(node.spec),
                   quote(node.spec.name()));
  if (node.is_set("placement") && node.spec.placement() == pb::THREAD)
    return invalid("{}: with several hosts, the placement cannot be thread", node.place_of("placement"));
  node.spec.set_placement(pb::PROCESS);
  node.overrule_default("placement", {"process", pb::PROCESS});
  return absl::OkStatus();
}

}  // namespace

absl::Status settle_ranks(resolved_node& node) {
  if (is_external(node.spec.worker().engine()))
    return settle_external_ranks(node);
  if (!node.runs_model() || node.spec.worker().engine() == pb::SIM)
    return absl::OkStatus();
  const auto* degree = node.is_worker() ? first_degree(node) : nullptr;
  if (!computes(node.spec))
    return degree == nullptr
               ? absl::OkStatus()
               : invalid("{}: {} does not work with the echo engine", node.place_of(degree->name), degree->name);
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
  node.overrule_default("placement", {"process", pb::PROCESS});
  node.overrule_default("peer_weights", {"false", 0, value_type::boolean});
  return absl::OkStatus();
}

absl::Status check_ranks(const resolved_graph& graph) {
  for (const auto& node : graph.nodes) {
    const auto* degree = node.is_worker() && computes(node.spec) ? first_degree(node) : nullptr;
    if (degree == nullptr)
      continue;
    // What is wrong with the model itself, or with one that is not here yet, is reported at the start.
    const auto config =
        load_model_config(std::ranges::find(graph.models, node.spec.model(), &pb::Model::key)->source());
    if (config.ok())
      DYNAMO_RETURN_IF_ERROR(located(node.place_of(degree->name), check_shard(*config, shard_of(node.spec))));
  }
  return absl::OkStatus();
}

}  // namespace dynamo::graph_file
