#include "engine/gpu/cuda_module.hpp"
#include "kernels/cuda/backend.hpp"
#include "kernels/cuda/products.hpp"
#include "transport/cuda/links.hpp"

namespace dynamo::cuda {
namespace {

class loaded_module final : public cuda_module {
public:
  absl::StatusOr<std::vector<gpu_facts>> gpus() const override {
    int count = 0;
    const auto error = cudaGetDeviceCount(&count);
    if (error == cudaErrorNoDevice || (error == cudaSuccess && count == 0))
      return absl::NotFoundError("CUDA sees no GPU");
    if (error != cudaSuccess)
      return make_error(absl::StatusCode::kFailedPrecondition, "CUDA cannot start: {}", cudaGetErrorString(error));
    std::vector<gpu_facts> all;
    for (int gpu = 0; gpu < count; ++gpu) {
      DYNAMO_ASSIGN_OR_RETURN(all.emplace_back(), facts_of(gpu));
    }
    return all;
  }

  std::string versions() const override {
    int driver = 0;
    int runtime = 0;
    cudaDriverGetVersion(&driver);
    cudaRuntimeGetVersion(&runtime);
    const auto of_cuda = [](int number) { return fmt::format("{}.{}", number / 1000, number % 1000 / 10); };
    const auto of_library = [](std::size_t number) {
      return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
    };
    return fmt::format("driver {}, runtime {}, cuBLASLt {}, NCCL {}", of_cuda(driver), of_cuda(runtime),
                       of_library(cublasLtGetVersion()), nccl_version() == 0 ? "missing" : of_library(nccl_version()));
  }

  absl::StatusOr<double> measure_bandwidth(int gpu) const override { return cuda::measure_bandwidth(gpu); }

  std::unique_ptr<matrix_packer> make_packer() const override { return std::make_unique<row_packer>(); }

  absl::StatusOr<std::unique_ptr<gpu_backend>> make_backend(int gpu, fast_paths paths) const override {
    return make_cuda_backend(gpu, paths);
  }

  absl::StatusOr<std::unique_ptr<device_link>> make_link(int gpu, std::span<std::byte> pool) const override {
    return make_device_link(gpu, pool);
  }

  absl::StatusOr<std::string> make_communicator_id() const override { return make_nccl_id(); }

  absl::StatusOr<std::unique_ptr<communicator>> join(gpu_backend& device, const std::string& id, int member,
                                                     int members) const override {
    const auto& own = static_cast<stream_backend&>(device);
    return join_nccl(own.gpu(), own.stream(), id, member, members);
  }
};

}  // namespace
}  // namespace dynamo::cuda

const dynamo::cuda_module* dynamo_cuda_module(int version) {
  static const auto* module = new dynamo::cuda::loaded_module;  // Never destroyed: a worker's thread may outlive main.
  return version == dynamo::cuda_module::version ? module : nullptr;
}
