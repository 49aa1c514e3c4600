#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/types.hpp"
#include "transport/proto/planner.pb.h"

namespace dynamo {

/// Adds `more`, times `factor`, to every count.
void add_counts(pb::TrafficCounts& counts, const pb::TrafficCounts& more, double factor = 1);

struct pool_rates {
  pb::TrafficCounts counts;
  std::vector<pb::SlowStart> slow_starts;
};

/// A model's traffic over all gateways. The counts are for one second.
struct model_rates {
  pb::TrafficCounts counts;
  std::map<std::string, pool_rates> pools;
  double in_flight = 0;
  double waiting = 0;
  double waiting_tokens = 0;
};

struct traffic_sample {
  std::map<std::string, model_rates> models;
  pb::Slo slo;               ///< The strictest.
  bool is_complete = false;  ///< Every gateway has been heard from.
};

/// Turns the gateways' sums into rates, each by its own clock, so that a report that is late looks like no burst.
class traffic_ledger {
public:
  static constexpr std::chrono::milliseconds silence{3500};

  /// `some_unlinked`: the graph has others, which cannot be heard.
  void set_gateways(const std::set<replica_id>& gateways, bool some_unlinked);
  void add(replica_id gateway, pb::Traffic report, time_point now);

  /// Empty if no gateway has been heard from lately.
  std::optional<traffic_sample> sample(time_point now);

private:
  struct account {
    std::optional<pb::Traffic> counted;
    pb::Traffic latest;
    time_point heard;
    std::optional<std::map<std::string, model_rates>> rates;  // Up to `counted`.
  };

  std::map<replica_id, account> accounts_;
  bool some_unlinked_ = false;
};

}  // namespace dynamo
