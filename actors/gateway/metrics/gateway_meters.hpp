#pragma once

#include <absl/container/flat_hash_map.h>

#include <atomic>
#include <limits>
#include <memory>
#include <mutex>

#include "actors/gateway/activity/recent_requests.hpp"
#include "actors/gateway/dispatcher.hpp"
#include "actors/gateway/metrics/exposition.hpp"

namespace dynamo::metrics {

/// The latest latencies of one worker. NaN until there is one.
struct worker_meters {
  std::atomic<double> first_token_seconds = std::numeric_limits<double>::quiet_NaN();
  std::atomic<double> inter_token_seconds = std::numeric_limits<double>::quiet_NaN();
};

struct router_meters {
  router_meters();
  void observe(const pb::Routing& decision);

  prometheus::Histogram hashing_ms;
  prometheus::Histogram matching_ms;
  prometheus::Histogram choosing_ms;
  prometheus::Histogram total_ms;
  prometheus::Histogram hit_rate;
};

/// What one gateway's requests have shown that belongs to no model. It forgets replicas that have left `graph`, also if
/// nobody scrapes it. Thread-safe.
class gateway_meters {
public:
  explicit gateway_meters(const dispatcher& graph) : graph_{graph} {}

  /// These two add the replica if it is new.
  std::shared_ptr<worker_meters> worker(replica_id id);
  std::shared_ptr<router_meters> router(replica_id id);

  std::atomic<std::uint64_t> disconnected_clients = 0;
  recent_requests recent;

private:
  template <class Meters>
  struct table {
    absl::flat_hash_map<replica_id, std::shared_ptr<Meters>> entries;
    std::size_t sweep_at = 0;
  };

  template <class Meters>
  std::shared_ptr<Meters> find_or_add(table<Meters>& known, replica_id id);

  const dispatcher& graph_;
  std::mutex mutex_;
  table<worker_meters> workers_;
  table<router_meters> routers_;
};

}  // namespace dynamo::metrics
