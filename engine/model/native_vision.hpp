#pragma once

#include <memory>

#include "engine/executor.hpp"
#include "engine/model/packed_model.hpp"
#include "engine/vision_executor.hpp"

namespace dynamo {

/// Null if the model takes no images. It has a back end of its own, whose threads sleep between launches.
absl::StatusOr<std::unique_ptr<vision_executor>> make_native_vision(const packed_model& weights, const cpu_share& cpu,
                                                                    std::optional<int> gpu = {});

}  // namespace dynamo
