/// The keys that say how long a worker takes: its profile, and the hardware that a simulated one stands for.
#pragma once

#include <string>

#include "base/status.hpp"
#include "graph/file/validate.hpp"

namespace dynamo::graph_file {

/// The JSON for a profile that is written as a YAML map.
std::string profile_as_json(const yaml_value& map);

/// Inline JSON, or the content of the file that the setting names.
absl::StatusOr<value> profile_source(const setting& written);

absl::StatusOr<value> gpu_name(const setting& written);

/// A known model's name, or the absolute path of a config.json or its folder.
absl::StatusOr<value> shape_source(const setting& written);

/// Checks a worker's keys against each other, and leaves to its hardware or its profile what they do not say.
absl::Status settle_timing_keys(resolved_node& worker);

/// That each simulated worker's model fits its GPUs, and its KV the workers that it sends to. A model that has yet to
/// be downloaded is checked when the worker starts.
absl::Status check_timing(const resolved_graph& graph);

}  // namespace dynamo::graph_file
