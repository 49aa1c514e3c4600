#include "engine/gpu/cuda_module.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

namespace dynamo {
namespace {

namespace fs = std::filesystem;

constexpr const char* module_name = "libdynamo_cuda.so";

absl::StatusOr<fs::path> find_module() {
  if (const char* chosen = std::getenv("DYNAMO_CUDA_MODULE"); chosen != nullptr && *chosen != '\0')
    return fs::path{chosen};
  // The module's libraries take long to load, and are of no use without a driver.
  if (::dlopen("libcuda.so.1", RTLD_LAZY) == nullptr)
    return absl::NotFoundError("this host has no NVIDIA driver");
  std::error_code ignored;
  const auto folder = fs::read_symlink("/proc/self/exe", ignored).parent_path();
  for (const auto& place : {folder, folder / DYNAMO_MODULE_FROM_PROGRAM, fs::path{DYNAMO_MODULE_FOLDER}})
    if (fs::exists(place / module_name, ignored))
      return place / module_name;
  return make_error(absl::StatusCode::kFailedPrecondition,
                    "{} is neither beside the program nor installed; build with the CUDA Toolkit and NCCL, or set "
                    "DYNAMO_CUDA_MODULE",
                    module_name);
}

absl::StatusOr<cuda_host> load() {
  DYNAMO_ASSIGN_OR_RETURN(const auto file, find_module());
  void* library = ::dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : ::dlsym(library, "dynamo_cuda_module");
  if (entry == nullptr)
    return make_error(absl::StatusCode::kFailedPrecondition, "the CUDA module cannot be loaded: {}", ::dlerror());
  cuda_host host{reinterpret_cast<decltype(&dynamo_cuda_module)>(entry)(cuda_module::version)};
  if (host.module == nullptr)
    return make_error(absl::StatusCode::kFailedPrecondition, "{} is of another version of Dynamo", file.string());
  DYNAMO_ASSIGN_OR_RETURN(host.gpus, host.module->gpus());
  return host;
}

}  // namespace

const absl::StatusOr<cuda_host>& find_cuda() {
  static const auto* host = new auto{load()};  // Never destroyed: a worker's thread may outlive main.
  return *host;
}

absl::StatusOr<const cuda_module*> module_for(int gpu) {
  const auto& host = find_cuda();
  if (!host.ok())
    return make_error(absl::StatusCode::kFailedPrecondition, "no GPU can be used: {}", message_of(host.status()));
  if (gpu >= std::ssize(host->gpus))
    return invalid("there is no GPU {}: this host has {}", gpu, host->gpus.size());
  return host->module;
}

}  // namespace dynamo
