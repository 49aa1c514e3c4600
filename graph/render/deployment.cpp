#include "graph/render/deployment.hpp"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "graph/file/packing.hpp"

namespace dynamo::render {
namespace {

/// What a StatefulSet's name may have, so that the labels made from it fit.
constexpr std::size_t max_workload_name = 52;

absl::Status check_nodes(const deployment& plan) {
  std::set<std::string> taken;
  for (const auto& node : plan.graph.nodes) {
    const auto name = plan.name_of(kube::object_name(node.spec.name()));
    if (!kube::is_dns_label(name) || name.size() > max_workload_name)
      return invalid(
          "{}: Kubernetes would call this node {}, which must end in a letter or digit and have at most {} "
          "characters; change its name or --name",
          node.place, name, max_workload_name);
    if (!taken.insert(name).second)
      return invalid("{}: Kubernetes would call this node {}, and another too", node.place, name);
    if (node.is_gateway() && (!node.spec.gateway().http() || node.spec.gateway().port() == 0))
      return invalid("{}: in a pod, a gateway needs http and a port other than 0", node.place);
  }
  return absl::OkStatus();
}

json service_of(const deployment& plan, const pb::NodeSpec& gateway) {
  auto service = plan.object("v1", "Service", plan.name_of(kube::object_name(gateway.name())));
  service["spec"]["selector"] = plan.selector(gateway);
  service["spec"]["ports"].push_back({{"name", "http"}, {"port", gateway.gateway().port()}, {"targetPort", "http"}});
  return service;
}

json compute_domain(const deployment& plan) {
  auto domain = plan.object("resource.nvidia.com/v1beta1", "ComputeDomain", plan.where.name);
  domain["spec"]["numNodes"] = 0;  // Pods may come and go.
  domain["spec"]["channel"]["resourceClaimTemplate"]["name"] = plan.name_of("channel");
  return domain;
}

}  // namespace

std::string deployment::label_key(pb::Packing::Domain domain) const {
  const std::string name{graph_file::domain_name(std::min(domain, pb::Packing::HOST))};
  if (label_keys.contains(name))
    return label_keys.at(name);
  return std::string{
      std::ranges::find_if(kube::node_label_keys, [&](const auto& each) { return each.first == name; })->second};
}

json deployment::selector(const pb::NodeSpec& node) const {
  return {{kube::graph_label, where.name}, {kube::node_label, kube::object_name(node.name())}};
}

json deployment::object(std::string_view api_version, std::string_view kind, const std::string& name) const {
  json result{{"apiVersion", api_version}, {"kind", kind}};
  result["metadata"]["name"] = name;
  if (!kind.starts_with("Cluster"))
    result["metadata"]["namespace"] = name_space;
  result["metadata"]["labels"][kube::graph_label] = where.name;
  return result;
}

absl::StatusOr<std::vector<json>> manifests(const deployment& plan) {
  DYNAMO_RETURN_IF_ERROR(check_nodes(plan));
  auto objects = access_objects(plan);
  objects.emplace_back(plan.object("v1", "ConfigMap", plan.name_of("graph")))["data"]["graph.yaml"] = plan.graph_text;
  if (plan.certificate_secret.empty()) {
    auto& secret = objects.emplace_back(plan.object("v1", "Secret", plan.name_of("certificates")));
    for (const auto& [file, content] : plan.certificates)
      secret["data"][file] = absl::Base64Escape(content);
  }
  if (plan.has_compute_domain)
    objects.push_back(compute_domain(plan));
  for (const auto& node : plan.graph.nodes)
    if (node.is_gateway())
      objects.push_back(service_of(plan, node.spec));
  if (plan.where.uses_grove) {
    DYNAMO_ASSIGN_OR_RETURN(objects.emplace_back(), clique_set(plan));
  } else {
    std::ranges::move(plain_workloads(plan), std::back_inserter(objects));
  }
  return objects;
}

}  // namespace dynamo::render
