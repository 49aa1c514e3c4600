#include "actors/planner/demand.hpp"

#include <algorithm>
#include <cmath>

namespace dynamo {
namespace {

constexpr double least_slowdown = 1.25;
constexpr double itl_deviations = 1.5;
constexpr double queue_rarity = 4;  // One prompt in e^4 waits for too long.

double busy_seconds(const step_work& work, const step_costs& costs) {
  return costs.of_streams(work) + costs.of_prompts(work);
}

/// Replicas whose every step is as full as it may be.
double saturated_by(const step_work& work, const replica_model& replica) {
  const double steps = std::max(work.streams / replica.max_streams, work.prompt_tokens / replica.chunk_tokens);
  return busy_seconds(work, replica.costs) + steps * replica.costs.step;
}

}  // namespace

double attainable_itl(const replica_model& replica, double stream_tokens) {
  const double alone = replica.costs.of({.streams = 1, .stream_context = stream_tokens});
  return std::max(replica.itl_limit, least_slowdown * alone);
}

double replicas_for(const pool_demand& demand, const replica_model& replica) {
  // The backlog of n replicas under a load m of variance v passes t seconds with odds of exp(-2 (n - m) n t / v).
  const double mean = saturated_by(demand.mean, replica);
  const double variance = std::pow(saturated_by(demand.deviation, replica), 2);
  const double for_queue = (mean + std::sqrt(mean * mean + 2 * queue_rarity * variance / replica.queue_limit)) / 2;
  if (demand.mean.streams <= 0)
    return for_queue;

  // A replica that spends the share b of its time on tokens takes step / (1 - b) for each step.
  const double itl = attainable_itl(replica, demand.mean.stream_context / demand.mean.streams);
  const double burst =
      itl_deviations * busy_seconds(demand.deviation, replica.costs) / std::sqrt(std::max(demand.stream_seconds, 1.0));
  const double for_itl = (busy_seconds(demand.mean, replica.costs) + burst) / (1 - replica.costs.step / itl);
  return std::max(for_queue, for_itl);
}

double replicas_holding(const step_work& on_hand, const replica_model& replica) {
  if (on_hand.streams <= 0)
    return 0;
  const double itl = attainable_itl(replica, on_hand.stream_context / on_hand.streams);
  return std::max(on_hand.streams / replica.max_streams,
                  replica.costs.of_streams(on_hand) / (itl - replica.costs.step));
}

}  // namespace dynamo
