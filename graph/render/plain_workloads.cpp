// Deployments, and StatefulSets for replicas that span hosts.
#include <nlohmann/json.hpp>

#include "graph/render/deployment.hpp"
#include "graph/supervisor/host_plan.hpp"

namespace dynamo::render {
namespace {

void pack_with(const deployment& plan, const pb::Packing& wish, const json& labels, json& pod) {
  const json term{{"labelSelector", {{"matchLabels", labels}}}, {"topologyKey", plan.label_key(wish.domain())}};
  auto& affinity = pod["affinity"]["podAffinity"];
  if (wish.is_preference())
    affinity["preferredDuringSchedulingIgnoredDuringExecution"].push_back({{"weight", 100}, {"podAffinityTerm", term}});
  else
    affinity["requiredDuringSchedulingIgnoredDuringExecution"].push_back(term);
}

json pod_template(const deployment& plan, const graph_file::resolved_node& node) {
  auto pod = pod_spec(plan, node);
  if (plan.graph.packing.domain() != pb::Packing::ANYWHERE)
    pack_with(plan, plan.graph.packing, {{kube::graph_label, plan.where.name}}, pod);
  // Each replica binds itself to a NUMA node.
  if (const auto& own = node.spec.packing(); own.domain() != pb::Packing::ANYWHERE && own.domain() != pb::Packing::NUMA)
    pack_with(plan, own, plan.selector(node.spec), pod);
  return {{"metadata", {{"labels", plan.selector(node.spec)}, {"annotations", pod_annotations(plan)}}}, {"spec", pod}};
}

}  // namespace

std::vector<json> plain_workloads(const deployment& plan) {
  std::vector<json> objects;
  for (const auto& node : plan.graph.nodes) {
    const auto scaled = kube::workload_of(plan.where, node.spec);
    const bool spans_hosts = hosts_of(node.spec) > 1;
    const auto name = plan.name_of(kube::object_name(node.spec.name()));
    auto& spec = objects.emplace_back(plan.object("apps/v1", spans_hosts ? "StatefulSet" : "Deployment", name))["spec"];
    spec["replicas"] = scaled ? node.spec.replicas() * scaled->count_per_replica : 1;
    spec["selector"]["matchLabels"] = plan.selector(node.spec);
    if (spans_hosts) {
      // A host is ready only once its partners run, so neither a start nor an update may wait for one pod.
      spec["serviceName"] = name;
      spec["podManagementPolicy"] = "Parallel";
      spec["updateStrategy"]["type"] = "OnDelete";
    } else {
      spec["strategy"]["rollingUpdate"] = {{"maxUnavailable", 0}, {"maxSurge", 1}};
    }
    spec["template"] = pod_template(plan, node);
  }
  return objects;
}

}  // namespace dynamo::render
