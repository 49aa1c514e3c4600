/// Memory that the GPUs of other hosts in an NVLink domain can map, as in an NVL72 rack. It takes the driver's API.
#pragma once

#include <cuda.h>

#include <optional>
#include <span>

#include "kernels/cuda/runtime.hpp"

namespace dynamo::cuda {

bool supports_fabric(int gpu);

/// Fails on a host that is in no such domain, or whose IMEX channel this process may not use.
absl::StatusOr<memory_owner> allocate_in_fabric(int gpu, std::size_t bytes);

/// Nothing for memory that `allocate_in_fabric` has not made.
std::optional<CUmemFabricHandle> export_to_fabric(std::byte* memory);

/// `bytes` is what was asked of `allocate_in_fabric`.
absl::StatusOr<memory_owner> import_from_fabric(int gpu, CUmemFabricHandle handle, std::size_t bytes);

}  // namespace dynamo::cuda
