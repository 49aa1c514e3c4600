#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "engine/timing/profile.hpp"
#include "graph/profile/stopwatch.hpp"

namespace dynamo::profiling {

struct survey_limits {
  double seconds = 0;  ///< To aim at. A slow worker gets shorter prompts and smaller batches, and at least one round.
  int context_tokens = 0;
  std::int64_t pool_tokens = 0;
  int block_size = 0;
  int max_batch = 0;
  int chunk_tokens = 0;  ///< Of a prompt, in one step.
};

/// Each is the median of its rounds.
struct timings {
  std::vector<timed_prompt> prompts;
  std::vector<timed_step> steps;
  int rounds = 0;
};

/// Times prompts of doubling length, batches of doubling size, and batches with long contexts. It repeats them in
/// rounds, so that a disturbance spoils no point as a whole. `progress` gets the share of the time that has passed.
absl::StatusOr<timings> survey(stopwatch& watch, const survey_limits& limits,
                               const std::function<void(double)>& progress);

}  // namespace dynamo::profiling
