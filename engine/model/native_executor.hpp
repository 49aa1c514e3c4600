#pragma once

#include <filesystem>
#include <memory>

#include "base/status.hpp"
#include "engine/executor.hpp"
#include "engine/model/calibration.hpp"
#include "engine/model/packed_model.hpp"

namespace dynamo {

/// Fails as the next would, so that a wrong size need not wait for the weights.
absl::Status check_native_options(const model_config& config, const executor_options& options);

/// Runs weights that were packed for the CPU back end, and makes their KV pool.
absl::StatusOr<std::unique_ptr<executor>> make_native_executor(const packed_model& weights,
                                                               const executor_options& options,
                                                               const calibration_options& calibration);

/// The same for the model in `folder`, with no snapshot and no calibration.
absl::StatusOr<std::unique_ptr<executor>> make_native_executor(const std::filesystem::path& folder,
                                                               const executor_options& options);

}  // namespace dynamo
