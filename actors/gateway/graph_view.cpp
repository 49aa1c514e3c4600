#include "actors/gateway/graph_view.hpp"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>

#include "actors/sleeping_pool.hpp"
#include "actors/topology.hpp"

namespace dynamo {
namespace {

void add_health(pb::NodeHealth& total, const pb::NodeHealth& of_host) {
  // The failure that keeps recurring is the one to show.
  if (!of_host.last_failure().empty() && (of_host.crash_loop() || !total.crash_loop()))
    total.set_last_failure(of_host.last_failure());
  total.set_restarts(total.restarts() + of_host.restarts());
  total.set_crash_loop(total.crash_loop() || of_host.crash_loop());
}

}  // namespace

std::vector<node_view> view_graph(const pb::GraphSpec& spec, const pb::Topology& topology) {
  std::vector<node_view> nodes;
  for (const auto& node : spec.nodes())
    nodes.push_back({node.name(), node.kind(), node.role(),
                     takes_jobs(node.role()) ? node.model() : model_name(spec, node.model())});
  const auto node_of = [&](const pb::Replica& replica) -> node_view& {
    if (const auto known = std::ranges::find(nodes, replica.node(), &node_view::name); known != nodes.end())
      return *known;
    nodes.push_back({replica.node(), absl::AsciiStrToLower(pb::Role_Name(replica.role())), replica.role(),
                     model_name(spec, replica.model())});
    return nodes.back();
  };

  absl::flat_hash_set<std::uint64_t> listed;
  for (const auto& replica : topology.replicas()) {
    listed.insert(replica.id());
    node_of(replica).members.push_back(replica);
  }
  for (const auto& replica : topology.expected())
    if (replica.id() == 0 ? !is_sleeping_pool(replica) : listed.insert(replica.id()).second)
      node_of(replica).expected.emplace_back(replica).set_state(pb::Replica::STARTING);
  for (const auto& of_host : topology.health())
    if (const auto node = std::ranges::find(nodes, of_host.node(), &node_view::name); node != nodes.end())
      add_health(node->health, of_host);
  return nodes;
}

std::optional<std::string> model_name(const pb::GraphSpec& spec, const std::string& key) {
  for (const auto& model : spec.models())
    if (model.key() == key)
      return model.name();
  return std::nullopt;
}

std::string_view state_name(pb::Replica::State state) {
  if (state == pb::Replica::STARTING)
    return "starting";
  return state == pb::Replica::READY ? "ready" : "draining";
}

std::string_view tier_name(pb::Tier tier) {
  constexpr std::array<std::string_view, pb::Tier_ARRAYSIZE> names{"device", "host", "disk", "object", "peer"};
  return pb::Tier_IsValid(tier) ? names[tier] : "unknown";
}

}  // namespace dynamo
