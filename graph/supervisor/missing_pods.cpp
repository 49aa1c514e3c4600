#include "graph/supervisor/missing_pods.hpp"

#include <algorithm>

#include "actors/sleeping_pool.hpp"
#include "actors/topology.hpp"

namespace dynamo {
namespace {

/// A gateway hears of a ready replica over a link, and so later than it gets the directory.
constexpr std::chrono::seconds linking_grace{1};

}  // namespace

void missing_pods::add_to(pb::Directory& directory, std::span<const pb::NodeSpec> nodes, const replica_counts& wanted,
                          bool is_planned, time_point now) {
  for (const auto& node : nodes) {
    const auto count = wanted.find(node.name());
    if (count == wanted.end())
      continue;
    const auto is_its = [&](const pb::Replica& replica) { return replica.node() == node.name(); };
    auto coming = std::ranges::count_if(directory.expected(), is_its);
    bool serves = false;
    for (const auto& process : directory.processes()) {
      for (const auto& replica : process.replicas()) {
        coming += is_its(replica) && replica.state() != pb::Replica::DRAINING ? 1 : 0;
        serves = serves || (is_its(replica) && replica.state() == pb::Replica::READY);
      }
    }
    const auto loops = [&](const pb::NodeHealth& health) {
      return health.node() == node.name() && health.crash_loop();
    };
    if (coming == 0 && count->second > 0 && std::ranges::none_of(directory.health(), loops))
      (*directory.add_expected() = sleeping_pool(node)).clear_pid();
    auto& until = asleep_until_[node.name()];
    if (count->second == 0)
      until = now + std::chrono::milliseconds{node.start_timeout_ms()};
    else if (serves)
      until = std::min(until, now + linking_grace);
    if (is_planned && runs_model(node.role()) && now < until)
      *directory.add_expected() = sleeping_pool(node);
  }
}

}  // namespace dynamo
