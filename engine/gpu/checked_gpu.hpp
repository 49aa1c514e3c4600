/// A GPU proves itself before it serves.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/gpu/cuda_module.hpp"
#include "engine/model/config.hpp"
#include "kernels/check/trial.hpp"

namespace dynamo {

/// All that the model uses, in its own shapes where those choose a kernel.
std::vector<kernel_check> decoder_checks(const model_config& config, const kv_spec& pool);
std::vector<kernel_check> tower_checks(const vision_config& config);

/// Every kernel, in the shapes of well-known models.
std::vector<kernel_check> all_checks();

struct check_finding {
  std::string name;
  std::string path;  ///< The fast path that it used, if any.
  absl::StatusOr<float> error;
};

struct gpu_verdict {
  std::vector<check_finding> findings;
  fast_paths paths;     ///< Those that can be trusted.
  absl::Status status;  ///< A failure that nothing makes up for.
};

/// A check that fails with a fast path is run again without it. With `thorough`, so is one that passes.
gpu_verdict check_gpu(const cuda_module& cuda, int gpu, std::span<const kernel_check> checks, bool thorough = false);

/// Warns of each fast path that it switches off.
absl::StatusOr<std::unique_ptr<gpu_backend>> open_checked_gpu(int gpu, std::span<const kernel_check> checks);

/// Tries its copies on the start of the pool, which they overwrite.
absl::StatusOr<std::unique_ptr<device_link>> open_checked_link(int gpu, std::span<std::byte> pool);

}  // namespace dynamo
