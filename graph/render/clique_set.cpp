// Grove's PodCliqueSet: a clique for each node, within a scaling group if its replicas span hosts.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "graph/file/packing.hpp"
#include "graph/render/deployment.hpp"
#include "graph/supervisor/host_plan.hpp"

namespace dynamo::render {
namespace {

using graph_file::resolved_node;

/// Of a set's name with those of a scaling group and a clique.
constexpr std::size_t max_grove_names = 45;

/// Grove ends the whole set when a clique has been short of pods for this long. A pool may sleep for any time, and the
/// other nodes serve meanwhile.
constexpr auto never = "87600h";

json constraint_of(const deployment& plan, const pb::Packing& wish) {
  return {{"topologyName", plan.topology_name},
          {"pack",
           {{wish.is_preference() ? "preferred" : "required",
             graph_file::domain_name(std::min(wish.domain(), pb::Packing::HOST))}}}};
}

/// Nobody can wait for such a node, since it may have no pod.
bool may_be_empty(const resolved_node& node) {
  return node.spec.replicas() == 0 || (node.runs_model() && node.spec.min_replicas() == 0);
}

/// A node starts after those that it sends requests to.
std::set<std::string> predecessors(const deployment& plan, std::size_t index) {
  std::set<std::string> names;
  for (const auto& edge : plan.graph.edges)
    if (const auto& to = plan.graph.nodes[edge.to]; edge.from == index && !may_be_empty(to))
      names.insert(kube::clique_name(to.spec));
  return names;
}

void add_node(const deployment& plan, std::size_t index, json& set) {
  const auto& node = plan.graph.nodes[index];
  const auto hosts = static_cast<std::uint32_t>(hosts_of(node.spec));
  const auto name = kube::clique_name(node.spec);
  const auto replicas = kube::workload_of(plan.where, node.spec) ? std::max(node.spec.replicas(), 1U) : 1U;
  json clique{{"name", name}, {"labels", plan.selector(node.spec)}, {"annotations", pod_annotations(plan)}};
  clique["spec"] = {{"roleName", name}, {"replicas", hosts > 1 ? hosts : replicas}, {"minAvailable", hosts}};
  if (const auto before = predecessors(plan, index); !before.empty())
    clique["spec"]["startsAfter"] = before;
  clique["spec"]["podSpec"] = pod_spec(plan, node);
  auto* packed = &clique;
  if (hosts > 1) {
    auto& groups = set["podCliqueScalingGroups"];
    groups.push_back({{"name", kube::object_name(node.spec.name())},
                      {"cliqueNames", json::array({name})},
                      {"replicas", replicas},
                      {"minAvailable", 1}});
    packed = &groups.back();
  }
  if (const auto& own = node.spec.packing(); own.domain() != pb::Packing::ANYWHERE && own.domain() != pb::Packing::NUMA)
    (*packed)["topologyConstraint"] = constraint_of(plan, own);
  set["cliques"].push_back(std::move(clique));
}

}  // namespace

absl::StatusOr<json> clique_set(const deployment& plan) {
  const auto& nodes = plan.graph.nodes;
  std::set<std::string> names;
  std::vector<std::size_t> order;
  for (const auto& node : nodes) {
    const auto name = kube::clique_name(node.spec);
    const auto length = plan.where.name.size() + name.size() + (hosts_of(node.spec) > 1 ? node.spec.name().size() : 0);
    if (length > max_grove_names)
      return invalid(
          "{}: Grove would need {} characters for this node's names and the graph's, and takes {}; shorten its "
          "name or --name",
          node.place, length, max_grove_names);
    if (!names.insert(name).second)
      return invalid("{}: Grove would call this node's clique {}, and another too", node.place, name);
    order.push_back(order.size());
  }
  // Grove gives a pod the first template whose name its own ends with.
  std::ranges::stable_sort(order, std::greater{},
                           [&](std::size_t index) { return kube::clique_name(nodes[index].spec).size(); });
  json set{{"cliqueStartupType", "CliqueStartupTypeExplicit"}, {"terminationDelay", never}};
  if (plan.graph.packing.domain() != pb::Packing::ANYWHERE)
    set["topologyConstraint"] = constraint_of(plan, plan.graph.packing);
  for (const auto index : order)
    add_node(plan, index, set);
  auto object = plan.object("grove.io/v1alpha1", "PodCliqueSet", plan.where.name);
  object["spec"] = {{"replicas", 1}, {"template", std::move(set)}};
  return object;
}

}  // namespace dynamo::render
