#pragma once

#include <filesystem>
#include <memory>

#include "base/status.hpp"
#include "engine/executor.hpp"
#include "engine/model/calibration.hpp"
#include "engine/model/packed_model.hpp"

namespace dynamo {

class rank_group;

/// For the device that the options name.
absl::StatusOr<std::unique_ptr<matrix_packer>> make_packer(const executor_options& options);

/// Fails as the next two would, as far as that can be told without the weights.
absl::Status check_native_options(const model_config& config, const model_shard& shard,
                                  const executor_options& options);

/// Runs a whole model that `make_packer` has packed, and makes its KV pool.
absl::StatusOr<std::unique_ptr<executor>> make_native_executor(const packed_model& weights,
                                                               const executor_options& options,
                                                               const calibration_options& calibration);

/// The same for one shard, together with the other ranks of `group`. It describes the pool of them all and is given the
/// whole of each plan, but has results for the samples of its own data-parallel group alone.
absl::StatusOr<std::unique_ptr<executor>> make_rank_executor(const packed_model& weights,
                                                             const executor_options& options, rank_group& group);

/// For the whole model in `folder`, with no snapshot and no calibration.
absl::StatusOr<std::unique_ptr<executor>> make_native_executor(const std::filesystem::path& folder,
                                                               const executor_options& options);

}  // namespace dynamo
