#pragma once

#include <functional>
#include <string>

#include "graph/file/description.hpp"
#include "graph/profile/survey.hpp"

namespace dynamo::profiling {

struct profiled_worker {
  std::string node;
  timing_profile profile;
  timings measured;
};

/// Starts one replica of a worker node by itself, with the threads that the whole graph would give it, and fits a
/// profile to it in about `seconds`. An empty `node` is the first decode node. Throws as `server` does.
absl::StatusOr<profiled_worker> profile_worker(graph_file::description written, const std::string& node, double seconds,
                                               const std::function<void(double)>& progress);

}  // namespace dynamo::profiling
