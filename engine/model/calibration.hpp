#pragma once

#include <string>
#include <vector>

#include "base/snapshot.hpp"
#include "engine/executor.hpp"

namespace dynamo {

struct calibration_options {
  snapshot_store snapshots;
  std::string model;  ///< Its name or folder, so that the timings of new weights replace those of the old.
  /// False beside workers that serve: they would spoil the timings and be slowed by them. Saved ones are still used.
  bool may_measure = false;
};

/// The times of a few small steps, as saved for these weights, this CPU, its threads and the KV settings. If there are
/// none, it warms the device up, runs the steps and saves their times. They overwrite blocks of the pool.
absl::StatusOr<std::vector<timed_step>> calibrate(executor& device, const executor_options& limits,
                                                  const calibration_options& options);

}  // namespace dynamo
