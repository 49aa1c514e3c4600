/// A stand-in for the GPUs of a host, behind the real headers of CUDA, cuBLASLt and NCCL. It is stricter than they are,
/// and ends the process at a misuse.
///
/// - Work runs as late as it may: when a thread waits for it.
/// - A GPU's memory starts as NaNs, has AddressSanitizer's red zones, and where the CPU has protection keys, can be
///   touched only by work on that GPU or on one with peer access.
///
/// DYNAMO_STAND_IN holds settings, as `name=value,...`:
///   gpus, memory (MiB), capability, multiprocessors, peers (0 or 1), fabric (0 or 1);
///   broken: kernels, f16_products, library, f8_library, graphs or graph_results;
///   fault: a file. A step that finds it removes it, and its GPU fails for good.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <string_view>

namespace dynamo::stand_in {

[[noreturn]] void misuse(const char* what);

[[gnu::always_inline]] inline void require(bool holds, const char* otherwise) {
  if (!holds)
    misuse(otherwise);
}

/// Empty if it is not set.
std::string setting(std::string_view name);
int setting(std::string_view name, int usual);

inline bool is_broken(std::string_view part) {
  return setting("broken") == part;
}

/// The calling thread must have chosen one.
int current_gpu();

/// The stream must be of the current GPU.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);

/// Runs all that is queued for the current GPU.
void drain_gpu();

enum class memory_kind : std::uint8_t { pageable, pinned, device };

/// Of the allocation that holds all those bytes.
memory_kind kind_of(const void* address, std::size_t bytes);

/// While it lives, this thread is that GPU.
class gpu_access {
public:
  explicit gpu_access(int gpu);
  gpu_access(const gpu_access&) = delete;
  gpu_access& operator=(const gpu_access&) = delete;
  ~gpu_access();
};

}  // namespace dynamo::stand_in
