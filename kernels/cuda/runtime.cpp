#include "kernels/cuda/runtime.hpp"

#include <algorithm>

#include "base/units.hpp"

namespace dynamo::cuda {

absl::Status check(cudaError_t error, std::string_view what) {
  if (error == cudaSuccess)
    return absl::OkStatus();
  cudaGetLastError();  // Or the libraries would take it for one of theirs.
  return make_error(
      error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
      "the GPU cannot {}: {}", what, cudaGetErrorString(error));
}

absl::Status use_gpu(int gpu) {
  return check(cudaSetDevice(gpu), "be used");
}

absl::StatusOr<memory_owner> allocate_on_gpu(int gpu, std::size_t bytes) {
  DYNAMO_RETURN_IF_ERROR(use_gpu(gpu));
  void* memory = nullptr;
  if (const auto error = cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)); error != cudaSuccess)
    return check(error, "provide " + format_bytes(bytes));
  return own_on_gpu(gpu, static_cast<std::byte*>(memory), cudaFree);
}

absl::StatusOr<memory_owner> allocate_pinned(int gpu, std::size_t bytes) {
  DYNAMO_RETURN_IF_ERROR(use_gpu(gpu));
  void* memory = nullptr;
  if (const auto error = cudaHostAlloc(&memory, bytes, cudaHostAllocMapped); error != cudaSuccess)
    return check(error, fmt::format("pin {} of host memory", format_bytes(bytes)));
  return own_on_gpu(gpu, static_cast<std::byte*>(memory), cudaFreeHost);
}

absl::StatusOr<stream_owner> make_stream(int gpu, bool is_urgent) {
  DYNAMO_RETURN_IF_ERROR(use_gpu(gpu));
  int least = 0;
  int greatest = 0;
  DYNAMO_RETURN_IF_ERROR(check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "make a stream"));
  cudaStream_t stream = nullptr;
  DYNAMO_RETURN_IF_ERROR(check(
      cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, is_urgent ? greatest : least), "make a stream"));
  return own_on_gpu(gpu, stream, cudaStreamDestroy);
}

absl::StatusOr<event_owner> make_event(int gpu) {
  DYNAMO_RETURN_IF_ERROR(use_gpu(gpu));
  cudaEvent_t event = nullptr;
  DYNAMO_RETURN_IF_ERROR(
      check(cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming), "make an event"));
  return own_on_gpu(gpu, event, cudaEventDestroy);
}

}  // namespace dynamo::cuda
