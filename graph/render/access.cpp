// Service accounts, each with no more rights than its pods use.
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "actors/topology.hpp"
#include "graph/render/deployment.hpp"

namespace dynamo::render {
namespace {

json rule_for(const std::string& group, const std::string& resource, const std::vector<std::string>& verbs) {
  return {{"apiGroups", json::array({group})}, {"resources", json::array({resource})}, {"verbs", verbs}};
}

/// `kind` is Role or ClusterRole.
void grant(const deployment& plan, const std::string& kind, const std::string& name, const json& rules,
           const std::set<std::string>& accounts, std::vector<json>& objects) {
  constexpr auto version = "rbac.authorization.k8s.io/v1";
  objects.emplace_back(plan.object(version, kind, name))["rules"] = rules;
  auto& binding = objects.emplace_back(plan.object(version, kind + "Binding", name));
  binding["roleRef"] = {{"apiGroup", "rbac.authorization.k8s.io"}, {"kind", kind}, {"name", name}};
  for (const auto& account : accounts)
    binding["subjects"].push_back({{"kind", "ServiceAccount"}, {"name", account}, {"namespace", plan.name_space}});
}

json scaling_rules(const deployment& plan) {
  std::map<std::string, json> by_resource;
  for (const auto& node : plan.graph.nodes) {
    if (const auto object = kube::workload_of(plan.where, node.spec)) {
      const auto rule = rule_for(object->group, object->resource + "/scale", {"get", "patch"});
      by_resource.emplace(object->resource, rule).first->second["resourceNames"].push_back(object->name);
    }
  }
  auto rules = json::array();
  for (const auto& [resource, rule] : by_resource)
    rules.push_back(rule);
  return rules;
}

}  // namespace

std::string account_of(const deployment& plan, const pb::NodeSpec& node) {
  if (node.role() == pb::GATEWAY || node.role() == pb::PLANNER)
    return plan.name_of("scaler");
  // Where a pod is says nothing of the servers at its URLs.
  return plan.name_of(has_engine(node.role()) && node.worker().external().urls().empty() ? "worker" : "member");
}

std::vector<json> access_objects(const deployment& plan) {
  std::set<std::string> accounts;
  for (const auto& node : plan.graph.nodes)
    accounts.insert(account_of(plan, node.spec));
  std::vector<json> objects;
  objects.reserve(accounts.size());
  for (const auto& account : accounts)
    objects.push_back(plan.object("v1", "ServiceAccount", account));
  const auto leases = rule_for("coordination.k8s.io", "leases", {"list", "watch", "create", "patch", "delete"});
  grant(plan, "Role", plan.name_of("discovery"), json::array({leases}), accounts, objects);
  if (const auto rules = scaling_rules(plan); !rules.empty())
    grant(plan, "Role", plan.name_of("scaling"), rules, {plan.name_of("scaler")}, objects);
  if (const auto worker = plan.name_of("worker"); accounts.contains(worker))
    grant(plan, "ClusterRole", fmt::format("{}.{}.nodes", plan.name_space, plan.where.name),
          json::array({rule_for("", "nodes", {"get"})}), {worker}, objects);
  return objects;
}

}  // namespace dynamo::render
