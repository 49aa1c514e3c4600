/// Ranks every way to deploy a model by the timing model's steady state, which takes no simulation.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/size/problem.hpp"

namespace dynamo::sizing {

/// The replicas of one node.
struct pool {
  parallel_layout layout;
  int replicas = 1;
  int max_batch = 1;
  int prefill_chunk = 0;  ///< 0 is auto.
  double rate = 0;        ///< The requests a second that each is expected to manage.

  int gpus() const { return replicas * layout.gpus(); }
};

struct plan {
  std::optional<pool> prefill;  ///< Absent if the decode workers compute the prompts.
  pool decode;

  int gpus() const { return decode.gpus() + (prefill ? prefill->gpus() : 0); }
  double rate() const;
};

/// Such as "2 x tp4", or "prefill 3 x tp1, decode 1 x tp4".
std::string describe(const plan& what);

struct performance {
  double rate = 0;  ///< Requests a second.
  double ttft = 0;  ///< These two are seconds.
  double itl = 0;

  /// The requests in flight, by Little's law.
  double concurrency(const workload& load) const { return rate * (ttft + (load.output - 1) * itl); }
  double tokens_per_user() const { return 1 / (itl > 0 ? itl : ttft); }

  /// Output tokens a second. GPUs that a plan leaves idle count too.
  double tokens_per_gpu(const problem& given) const { return rate * given.load.output / given.gpus; }
};

struct estimate {
  plan what;
  performance expected;
};

/// Of either the aggregated or the disaggregated plans.
struct ranking {
  std::vector<estimate> best;      ///< They meet both targets, and their decode layouts differ. The best is first.
  std::vector<estimate> frontier;  ///< They meet the TTFT target. From the most for each GPU to the most for each user.
};

struct survey {
  ranking aggregated;
  ranking disaggregated;
};

/// Fails with kResourceExhausted if no plan meets the targets. The message then says why, and what would help.
absl::StatusOr<survey> survey_plans(const problem& given);

}  // namespace dynamo::sizing
