#pragma once

#include <functional>
#include <memory>
#include <set>

#include "actors/node.hpp"

namespace dynamo {

namespace pb {
class Traffic;
}

/// Counts a gateway's traffic for the planners, and tells them every second, even if there has been none. It does no
/// work for a token, and none at all until the graph has a planner.
class traffic_meter {
public:
  /// Kept with each sequence.
  struct timing {
    time_point arrived;
    time_point first_token;
    bool is_counted = false;
  };

  using visitor = std::function<void(const pb::Sequence&, const timing&)>;

  /// `for_each` shows its argument every sequence in flight.
  traffic_meter(node_context& context, std::function<void(const visitor&)> for_each);
  ~traffic_meter();

  void set_slo(const pb::Slo& slo);
  void on_topology();

  timing on_arrival(const pb::Sequence& sequence);
  /// With the first token of each attempt.
  void on_start(const pb::Sequence& sequence, timing& times, const pb::Prefill& prefill);
  void on_end(const pb::Sequence& sequence, const timing& times, replica_id worker);
  /// A sequence has no path. Its pool may be at zero, so the planners hear of it at once.
  void on_held(const pb::Sequence& sequence);

private:
  void count_encoding(const pb::Sequence& sequence, const pb::Encoding& encoding, double seconds);
  void tick();
  void report();

  node_context& context_;
  std::function<void(const visitor&)> for_each_;
  std::unique_ptr<pb::Traffic> totals_;
  std::set<std::string> held_models_;  // Since the last tick.
  bool is_on_ = false;
};

}  // namespace dynamo
