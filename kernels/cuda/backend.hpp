#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "kernels/gpu.hpp"

namespace dynamo::cuda {

absl::StatusOr<gpu_facts> facts_of(int gpu);

/// What a communicator needs of the back end that it serves.
class stream_backend : public gpu_backend {
public:
  virtual int gpu() const = 0;
  virtual cudaStream_t stream() const = 0;
};

absl::StatusOr<std::unique_ptr<gpu_backend>> make_cuda_backend(int gpu, fast_paths paths);

/// Bytes read and written in a second, by a copy that is far larger than the caches.
absl::StatusOr<double> measure_bandwidth(int gpu);

}  // namespace dynamo::cuda
