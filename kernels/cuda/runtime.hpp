/// CUDA's runtime, with owners and error values.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <string_view>
#include <type_traits>

#include "base/status.hpp"

namespace dynamo::cuda {

/// An error says that the GPU cannot do `what`.
absl::Status check(cudaError_t error, std::string_view what);

/// Makes it the calling thread's.
absl::Status use_gpu(int gpu);

using memory_owner = std::shared_ptr<std::byte>;
using stream_owner = std::shared_ptr<std::remove_pointer_t<cudaStream_t>>;
using event_owner = std::shared_ptr<std::remove_pointer_t<cudaEvent_t>>;

/// Gives `handle` to `destroy` with that GPU current, since a thread with none would make a context on the first.
template <class Handle, class Destroy>
std::shared_ptr<Handle> own_on_gpu(int gpu, Handle* handle, Destroy destroy) {
  return {handle, [gpu, destroy](Handle* ended) {
            cudaSetDevice(gpu);
            destroy(ended);
          }};
}

/// All four leave that GPU current.
absl::StatusOr<memory_owner> allocate_on_gpu(int gpu, std::size_t bytes);

/// Kernels reach it at the same address.
absl::StatusOr<memory_owner> allocate_pinned(int gpu, std::size_t bytes);

/// An urgent stream's kernels go before those of others.
absl::StatusOr<stream_owner> make_stream(int gpu, bool is_urgent);

/// A thread that waits for it sleeps.
absl::StatusOr<event_owner> make_event(int gpu);

}  // namespace dynamo::cuda
