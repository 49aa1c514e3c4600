/// Runs a graph's own gateways, routers, workers, planner and reconciler on a virtual clock, in one thread.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "actors/planner/decision.hpp"
#include "base/status.hpp"
#include "graph/sim/trace.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo::sim {

struct run_options {
  double speedup = 1;        ///< Divides the times of arrival.
  std::uint32_t copies = 1;  ///< Plays so many of the trace at once, each from another point and with its own prefixes.
  std::uint32_t clients =
      0;            ///< Unless 0, the times are ignored, and each client sends the next request when it is free.
  double ramp = 0;  ///< The clients join one by one over so many seconds.
  std::uint64_t seed = 1;
  double kill_every = 0;  ///< These two are the mean seconds between faults of a random worker, or 0 for none.
  double hang_every = 0;
  bool stops_when_beyond_capacity = false;     ///< As soon as `is_within_capacity` can no longer hold.
  std::function<void(double share)> progress;  ///< Of the requests, those that have ended. Called often.
};

struct request_outcome {
  enum class end : std::uint8_t { unfinished, served, refused, failed };

  double arrival = 0;  ///< Seconds, as are the next three.
  float ttft = 0;      ///< For one that had no token, how long it waited.
  float ttft_limit = 0;
  float itl = 0;  ///< The mean, or 0 for an output of one token.
  std::uint32_t input_tokens = 0;
  std::uint32_t cached_tokens = 0;
  std::uint32_t output_tokens = 0;  ///< Delivered.
  std::uint16_t failovers = 0;
  end how = end::unfinished;
  bool met_slo = false;
};

struct pool_sample {
  std::uint32_t ready = 0;
  std::uint32_t starting = 0;
  std::uint32_t draining = 0;
  std::uint32_t active_requests = 0;
  float kv_usage = 0;  ///< The share of the blocks that sequences hold.
};

struct timeline_point {
  double seconds = 0;
  std::uint32_t queued_requests = 0;  ///< In routers.
  std::vector<pool_sample> pools;
};

struct worker_pool {
  std::string node;
  int gpus_each = 1;
  std::string timing;  ///< Where its times come from.
  bool is_a_guess = false;
};

struct timed_decision {
  double seconds = 0;
  planner_decision what;
};

struct injected_fault {
  double seconds = 0;
  std::string node;
  bool hangs = false;
};

/// Time 0 is the first arrival, when the graph as written is ready.
struct run_result {
  std::vector<request_outcome> requests;  ///< In order of arrival.
  pb::Slo slo;                            ///< The first gateway's, or the default if it sets none.
  double seconds = 0;                     ///< Until the last request ended.
  double gpu_seconds = 0;                 ///< A replica counts from its launch to its end.
  bool was_stopped = false;               ///< By `stops_when_beyond_capacity`.
  std::vector<worker_pool> pools;
  std::vector<timeline_point> timeline;  ///< A few hundred points, evenly spaced.
  std::vector<timed_decision> decisions;
  std::vector<injected_fault> faults;
  std::vector<std::pair<std::string, std::uint32_t>> errors;  ///< Why requests were not served, with counts.
};

/// The graph's models must have their folders. The same arguments give the same result.
absl::StatusOr<run_result> simulate(const pb::GraphSpec& graph, const trace& load, const run_options& options = {});

}  // namespace dynamo::sim
