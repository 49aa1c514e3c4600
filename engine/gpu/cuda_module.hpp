#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/gpu.hpp"
#include "transport/device_link.hpp"

namespace dynamo {

/// All that needs CUDA's libraries. It is a shared object, so that the program starts without them. Thread-safe.
class cuda_module {
public:
  /// Changes with this interface and those that it hands out.
  static constexpr int version = 1;

  virtual ~cuda_module() = default;

  /// This makes no context on any of them.
  virtual absl::StatusOr<std::vector<gpu_facts>> gpus() const = 0;

  /// Such as "driver 13.0, runtime 13.0, cuBLASLt 13.1.0, NCCL 2.28.9".
  virtual std::string versions() const = 0;

  /// Of the GPU's memory, in bytes a second. It takes an eighth of that memory for a moment.
  virtual absl::StatusOr<double> measure_bandwidth(int gpu) const = 0;

  /// Packs for any GPU.
  virtual std::unique_ptr<matrix_packer> make_packer() const = 0;

  virtual absl::StatusOr<std::unique_ptr<gpu_backend>> make_backend(int gpu, fast_paths paths) const = 0;

  /// For the memory of a KV pool of that GPU.
  virtual absl::StatusOr<std::unique_ptr<device_link>> make_link(int gpu, std::span<std::byte> pool) const = 0;

  /// The first member makes an id, and all join with it. `join` waits for the others.
  virtual absl::StatusOr<std::string> make_communicator_id() const = 0;
  virtual absl::StatusOr<std::unique_ptr<communicator>> join(gpu_backend& device, const std::string& id, int member,
                                                             int members) const = 0;
};

/// The module, and the GPUs that it has found, of which there is at least one.
struct cuda_host {
  const cuda_module* module = nullptr;
  std::vector<gpu_facts> gpus;
};

/// Loads it at the first call. The error says why no GPU can be used, and is kNotFound if the host simply has none.
const absl::StatusOr<cuda_host>& find_cuda();

/// The module, if that GPU exists.
absl::StatusOr<const cuda_module*> module_for(int gpu);

}  // namespace dynamo

/// What the module exports. Null for another version.
extern "C" [[gnu::visibility("default")]] const dynamo::cuda_module* dynamo_cuda_module(int version);
