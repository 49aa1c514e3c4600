/// Runs the graphs of the best estimates in the simulator, each at the most load that it serves within the targets.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "graph/sim/summary.hpp"
#include "graph/size/estimate.hpp"

namespace dynamo::sizing {

struct trial {
  estimate candidate;

  /// What was simulated: the candidate, or if that would take long, the same with fewer replicas.
  plan part;
  double scale = 1;  ///< How many such parts the candidate holds.

  sim::run_options load;       ///< Under which the part met the targets.
  std::uint32_t requests = 0;  ///< In that run.
  sim::summary summary;        ///< Of a closed loop, only the requests between its ramp and its end.
  performance simulated;       ///< The rate is the whole candidate's, and the times are medians.

  bool is_whole() const { return part.gpus() == candidate.what.gpus(); }
};

/// Called on any thread, but on one at a time.
using progress_report = std::function<void(std::string_view activity, double share)>;

/// Those that met the targets, the best first. Fails with kResourceExhausted if none did.
absl::StatusOr<std::vector<trial>> run_trials(const problem& given, const survey& found,
                                              const progress_report& progress = {});

}  // namespace dynamo::sizing
