#include "actors/gateway/metrics/gateway_meters.hpp"

#include <absl/container/flat_hash_set.h>

#include "actors/gateway/metrics/model_meters.hpp"

namespace dynamo::metrics {

router_meters::router_meters()
    : hashing_ms{decades(-3, 2)},
      matching_ms{decades(-3, 2)},
      choosing_ms{decades(-3, 2)},
      total_ms{decades(-3, 2)},
      hit_rate{{0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1}} {}

void router_meters::observe(const pb::Routing& decision) {
  hashing_ms.Observe(decision.hashing_ms());
  matching_ms.Observe(decision.matching_ms());
  choosing_ms.Observe(decision.choosing_ms());
  total_ms.Observe(decision.hashing_ms() + decision.matching_ms() + decision.choosing_ms());
  if (decision.prompt_blocks() > 0)
    hit_rate.Observe(static_cast<double>(decision.overlap_blocks()) / decision.prompt_blocks());
}

template <class Meters>
std::shared_ptr<Meters> gateway_meters::find_or_add(table<Meters>& known, replica_id id) {
  const std::scoped_lock lock{mutex_};
  if (const auto found = known.entries.find(id); found != known.entries.end())
    return found->second;
  // Only when the table has doubled, so that a graph of many replicas is not copied for each.
  if (known.entries.size() > known.sweep_at) {
    const auto members = graph_.topology();
    absl::flat_hash_set<replica_id> live;
    for (const auto& replica : members.replicas())
      live.insert(replica.id());
    absl::erase_if(known.entries, [&](const auto& entry) { return !live.contains(entry.first); });
    known.sweep_at = 2 * known.entries.size();
  }
  return known.entries[id] = std::make_shared<Meters>();
}

std::shared_ptr<worker_meters> gateway_meters::worker(replica_id id) {
  return find_or_add(workers_, id);
}

std::shared_ptr<router_meters> gateway_meters::router(replica_id id) {
  return find_or_add(routers_, id);
}

}  // namespace dynamo::metrics
