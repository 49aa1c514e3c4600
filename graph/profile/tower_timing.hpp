#pragma once

#include <string>

#include "actors/gateway/dispatcher.hpp"
#include "media/processor.hpp"

namespace dynamo::profiling {

/// The seconds that a graph's vision tower takes for each token of a small image. `model` is a key.
absl::StatusOr<double> time_tower(dispatcher& graph, const std::string& model, const media::image_processor& processor);

}  // namespace dynamo::profiling
