#pragma once

#include <cstddef>
#include <span>

#include "graph/sim/simulator.hpp"

namespace dynamo::sim {

/// Capacity is the most load at which this share of the requests meets the SLO, and none waits for its first token
/// longer than this many times its limit.
inline constexpr double capacity_attainment = 0.9;
inline constexpr double starvation_factor = 10;

struct percentiles {
  double mean = 0;
  double p50 = 0;
  double p90 = 0;
  double p99 = 0;
  double max = 0;
};

struct summary {
  std::size_t requests = 0;
  std::size_t served = 0;
  std::size_t refused = 0;
  std::size_t failed = 0;
  std::size_t starved = 0;
  std::size_t failovers = 0;
  double attainment = 0;  ///< Over all requests.
  double hit_rate = 0;    ///< Of the served prompts' tokens, those that a cache supplied.
  percentiles ttft_ms;    ///< These two are over the served requests.
  percentiles itl_ms;
  double input_tokens = 0;
  double output_tokens = 0;

  bool is_within_capacity() const { return attainment >= capacity_attainment && starved == 0; }
};

inline bool has_starved(const request_outcome& request) {
  return request.ttft > starvation_factor * request.ttft_limit;
}

summary summarize(std::span<const request_outcome> requests);

}  // namespace dynamo::sim
