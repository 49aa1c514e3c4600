#include "graph/kube/names.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "graph/supervisor/host_plan.hpp"

namespace dynamo::kube {

bool is_dns_label(std::string_view text) {
  const auto is_allowed = [](unsigned char c) { return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-'; };
  return !text.empty() && text.size() <= 63 && absl::ascii_islower(static_cast<unsigned char>(text.front())) &&
         text.back() != '-' && std::ranges::all_of(text, is_allowed);
}

std::string object_name(std::string_view node) {
  auto name = absl::AsciiStrToLower(std::string{node});
  std::ranges::replace(name, '_', '-');
  return name;
}

std::string clique_name(const pb::NodeSpec& node) {
  return object_name(node.name()) + (hosts_of(node) > 1 ? "-hosts" : "");
}

std::optional<workload> workload_of(const installation& where, const pb::NodeSpec& node) {
  if (node.role() == pb::GATEWAY || node.role() == pb::PLANNER || !node.worker().external().urls().empty())
    return std::nullopt;
  const auto hosts = static_cast<std::uint32_t>(hosts_of(node));
  if (where.uses_grove)  // Grove names them after the set and its one replica.
    return workload{"grove.io", "v1alpha1", hosts > 1 ? "podcliquescalinggroups" : "podcliques",
                    where.name + "-0-" + object_name(node.name())};
  return workload{"apps", "v1", hosts > 1 ? "statefulsets" : "deployments", where.name + "-" + object_name(node.name()),
                  hosts};
}

}  // namespace dynamo::kube
