#include <algorithm>
#include <chrono>

#include "kernels/cuda/backend.hpp"
#include "kernels/cuda/fabric.hpp"

namespace dynamo::cuda {

absl::StatusOr<gpu_facts> facts_of(int gpu) {
  cudaDeviceProp properties{};
  int count = 0;
  DYNAMO_RETURN_IF_ERROR(check(cudaGetDeviceProperties(&properties, gpu), "be described"));
  DYNAMO_RETURN_IF_ERROR(check(cudaGetDeviceCount(&count), "be described"));
  gpu_facts facts{.name = properties.name,
                  .capability = 10 * properties.major + properties.minor,
                  .memory_bytes = properties.totalGlobalMem,
                  .multiprocessors = properties.multiProcessorCount,
                  .has_fabric = supports_fabric(gpu)};
  for (int other = 0; other < count; ++other)
    if (int can = 0; other != gpu && cudaDeviceCanAccessPeer(&can, gpu, other) == cudaSuccess && can != 0)
      facts.peers.push_back(other);
  return facts;
}

absl::StatusOr<double> measure_bandwidth(int gpu) {
  constexpr int copies = 10;
  DYNAMO_ASSIGN_OR_RETURN(const auto facts, facts_of(gpu));
  const std::size_t bytes = std::min<std::size_t>(facts.memory_bytes / 16, std::size_t{2} << 30U);
  DYNAMO_ASSIGN_OR_RETURN(const auto memory, allocate_on_gpu(gpu, 2 * bytes));
  DYNAMO_ASSIGN_OR_RETURN(const auto stream, make_stream(gpu, /*is_urgent=*/false));
  DYNAMO_RETURN_IF_ERROR(check(cudaMemsetAsync(memory.get(), 1, bytes, stream.get()), "copy"));
  double best = 0;
  for (int round = 0; round < 3; ++round) {
    const auto began = std::chrono::steady_clock::now();
    for (int copy = 0; copy < copies; ++copy)
      DYNAMO_RETURN_IF_ERROR(check(
          cudaMemcpyAsync(memory.get() + bytes, memory.get(), bytes, cudaMemcpyDeviceToDevice, stream.get()), "copy"));
    DYNAMO_RETURN_IF_ERROR(check(cudaStreamSynchronize(stream.get()), "copy"));
    best = std::max(best,
                    2.0 * copies * static_cast<double>(bytes) / to_seconds(std::chrono::steady_clock::now() - began));
  }
  return best;
}

}  // namespace dynamo::cuda
