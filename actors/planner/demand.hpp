/// How many replicas a load takes, from the costs of a step.
#pragma once

#include <limits>

#include "engine/timing/work.hpp"

namespace dynamo {

/// What one replica can do, and how quickly it must.
struct replica_model {
  step_costs costs;
  double max_streams = 1;  ///< By its batch or its KV pool, whichever is less.
  double chunk_tokens = 1;
  double itl_limit = std::numeric_limits<double>::infinity();
  double queue_limit = std::numeric_limits<double>::infinity();  ///< Seconds that a prompt can afford to wait.
};

/// The work that reaches a pool in a second. Its `streams` are output tokens.
struct pool_demand {
  step_work mean;
  step_work deviation;        ///< The standard deviation of a second's work.
  double stream_seconds = 1;  ///< How long a stream lasts, over which bursts even out.
};

/// The ITL to plan for: the limit, unless even a stream alone comes too close to it.
double attainable_itl(const replica_model& replica, double stream_tokens);

/// With fractions. The pool is then just large enough for nearly all requests to meet the limits.
double replicas_for(const pool_demand& demand, const replica_model& replica);

/// The same for the streams that are running, whatever may arrive.
double replicas_holding(const step_work& on_hand, const replica_model& replica);

}  // namespace dynamo
