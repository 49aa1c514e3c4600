/// What one replica settles into under a constant load, in closed form. It knows nothing of bursts, of the spread of
/// lengths or of cache hits, which take the simulator.
#pragma once

#include <limits>

#include "engine/timing/worker_timing.hpp"

namespace dynamo {

/// Clients that each send their next request when the last has ended.
struct steady_load {
  double concurrency = 1;  ///< On this replica.
  double prompt_tokens = 1;
  double output_tokens = 1;
  double max_batch = std::numeric_limits<double>::infinity();
  double prefill_chunk = 8192;  ///< The most prompt tokens in one step.
};

struct steady_state {
  double batch = 0;                ///< Requests that it works on at once. The rest wait.
  double token_seconds = 0;        ///< The mean time for an output token. 0 on a prefill worker.
  double first_token_seconds = 0;  ///< With any wait for a place. On a decode worker, only that wait and one step.
  double requests_per_second = 0;  ///< 0, with infinite times, if one request does not fit the KV pool.
};

/// Of a worker that computes prompts too, which slows its streams.
steady_state aggregated_state(const worker_timing& worker, const steady_load& load);

/// Of the two halves of a disaggregated graph. Neither includes the transfer.
steady_state prefill_state(const worker_timing& worker, const steady_load& load);
steady_state decode_state(const worker_timing& worker, const steady_load& load);

}  // namespace dynamo
