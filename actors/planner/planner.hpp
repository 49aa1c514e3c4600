#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "actors/planner/allocation.hpp"
#include "actors/planner/decision.hpp"
#include "actors/planner/fleet.hpp"
#include "actors/planner/sizing_policy.hpp"

namespace dynamo {

/// Sizes the pools of a graph. Call `observe` once a second, and `decide` at the planner's interval.
class planner {
public:
  planner(const std::vector<pool_spec>& pools, pb::PlannerSettings settings, fleet& replicas,
          decision_observer on_decision);

  void on_topology(const topology& members, time_point now);
  void on_status(replica_id worker, const pb::WorkerStatus& status);
  /// Decides at once if a request waits for a pool that is at zero.
  void on_traffic(replica_id gateway, pb::Traffic report, time_point now);

  /// One that is on trial or has been replaced only watches.
  void set_acting(bool is_acting) { is_acting_ = is_acting; }

  void observe(time_point now);
  void decide(time_point now);

private:
  struct pool {
    pool_watch watch;
    std::unique_ptr<sizing_policy> policy;
    std::optional<pool_need> need;
    std::deque<std::pair<time_point, double>> needs;  // Within `scale_down_delay`, without their surges.
    std::optional<time_point> known_since;            // Its need has been known, and nobody has enlarged it.
    std::optional<time_point> idle_since;
    bool has_requests = false;
    std::optional<std::uint32_t> replicas;  // As the fleet last had it.
    std::uint32_t planned = 0;              // The same, or what has been advised.
    std::string last_refusal;
  };

  void read_counts();
  void update_need(pool& each, time_point now) const;
  bool is_asleep(const pool& each, time_point now) const;
  pool_claim claim_of(const pool& each, time_point now) const;
  bool can_switch(role_switch move, time_point now) const;
  bool switch_role(role_switch move, const pool_claim& claim, time_point now);
  void resize(pool& each, std::uint32_t replicas, const pool_claim& claim, time_point now);
  std::string reason_for(const pool& each, std::uint32_t replicas, const pool_claim& claim, time_point now) const;
  void announce(const pool& each, const planner_decision& decision) const;

  pb::PlannerSettings settings_;
  bool is_dynamo_;
  fleet& fleet_;
  decision_observer on_decision_;
  std::deque<pool> pools_;
  traffic_ledger ledger_;
  bool is_acting_ = true;
  bool hears_any_ = false;
  bool hears_all_ = false;
  bool has_warned_ = true;  // Of silence, which at the start is no news.
  std::map<std::pair<std::size_t, std::size_t>, time_point> refused_switches_;
};

}  // namespace dynamo
