#pragma once

#include <functional>
#include <vector>

#include "graph/sim/simulator.hpp"

namespace dynamo::sim {

struct capacity_probe {
  double speedup = 0;
  bool passed = false;
};

struct capacity_result {
  double speedup = 0;         ///< The highest that passed, or 0 if none did.
  bool is_unbounded = false;  ///< The trace is so small that it passes even when all of it comes at once.
  run_result run;             ///< At that speed-up, or at the first that was tried if none passed.
  std::vector<capacity_probe> probes;
};

/// Searches from `options.speedup` until a speed-up that passes is within `precision` of one that fails. `on_probe` is
/// told of each before it runs.
absl::StatusOr<capacity_result> find_capacity(const pb::GraphSpec& graph, const trace& load, run_options options,
                                              double precision = 0.01,
                                              const std::function<void(double speedup)>& on_probe = {});

}  // namespace dynamo::sim
