#pragma once

#include <memory>
#include <optional>
#include <string>

#include "actors/planner/pool.hpp"
#include "actors/planner/traffic_ledger.hpp"

namespace dynamo {

struct pool_need {
  double replicas = 0;
  std::string numbers;  ///< What it rests on, for people.
  double surge = 0;     ///< The part of `replicas` beyond what the present rate of arrivals takes.
};

/// Says how large one pool should be, whatever the budget and its bounds.
class sizing_policy {
public:
  virtual ~sizing_policy() = default;

  /// Once a second, with the traffic of the pool's model.
  virtual void observe(const model_rates& traffic, const pool_watch& pool, const pb::Slo& slo) = 0;

  /// Empty if it cannot tell now.
  virtual std::optional<pool_need> need(const pool_watch& pool) = 0;
};

/// `interval`: the seconds between two decisions.
std::unique_ptr<sizing_policy> make_slo_policy(double interval);
std::unique_ptr<sizing_policy> make_dynamo_policy();

}  // namespace dynamo
