#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <span>
#include <string>

#include "base/communicator.hpp"
#include "transport/device_link.hpp"

namespace dynamo::cuda {

/// `pool` is one whole allocation on that GPU.
absl::StatusOr<std::unique_ptr<device_link>> make_device_link(int gpu, std::span<std::byte> pool);

/// 22809 for 2.28.9, or 0 if the library cannot be loaded.
int nccl_version();

absl::StatusOr<std::string> make_nccl_id();

/// Its operations go on `stream`, and must be called with that GPU current.
absl::StatusOr<std::unique_ptr<communicator>> join_nccl(int gpu, cudaStream_t stream, const std::string& id, int member,
                                                        int members);

}  // namespace dynamo::cuda
