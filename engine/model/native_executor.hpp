#pragma once

#include <filesystem>
#include <memory>

#include "base/status.hpp"
#include "engine/executor.hpp"

namespace dynamo {

/// Loads the model in `folder` onto the CPU back end and makes its KV pool.
absl::StatusOr<std::unique_ptr<executor>> make_native_executor(const std::filesystem::path& folder,
                                                               const executor_options& options);

}  // namespace dynamo
