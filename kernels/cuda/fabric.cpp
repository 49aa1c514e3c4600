#include "kernels/cuda/fabric.hpp"

namespace dynamo::cuda {
namespace {

/// The first with fabric handles.
constexpr unsigned driver_api_version = 12040;

/// Through the runtime, so that the module need not link the driver's library.
template <class Function, class... Arguments>
CUresult call_driver(const char* name, Arguments... arguments) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, driver_api_version, cudaEnableDefault, nullptr) !=
          cudaSuccess ||
      function == nullptr)
    return CUDA_ERROR_NOT_SUPPORTED;
  return reinterpret_cast<Function*>(function)(arguments...);
}

#define DYNAMO_DRIVER(name, ...) call_driver<decltype(name)>(#name, __VA_ARGS__)

absl::Status check_driver(CUresult result, std::string_view what) {
  if (result == CUDA_SUCCESS)
    return absl::OkStatus();
  const char* text = "unknown error";
  DYNAMO_DRIVER(cuGetErrorString, result, &text);
  return make_error(absl::StatusCode::kUnavailable, "the GPU cannot {} fabric memory: {}", what,
                    text == nullptr ? "" : text);
}

CUmemAllocationProp properties_on(int gpu) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu;
  return properties;
}

absl::StatusOr<std::size_t> whole_pages(int gpu, std::size_t bytes) {
  DYNAMO_RETURN_IF_ERROR(use_gpu(gpu));
  const auto properties = properties_on(gpu);
  std::size_t page = 0;
  DYNAMO_RETURN_IF_ERROR(check_driver(
      DYNAMO_DRIVER(cuMemGetAllocationGranularity, &page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM), "size"));
  return (bytes + page - 1) / page * page;
}

/// Takes the handle over. The memory lives for as long as it is mapped anywhere.
absl::StatusOr<memory_owner> map_handle(int gpu, CUmemGenericAllocationHandle handle, std::size_t bytes) {
  constexpr std::size_t zero = 0;
  CUdeviceptr address = 0;
  auto result = DYNAMO_DRIVER(cuMemAddressReserve, &address, bytes, zero, CUdeviceptr{0}, 0ULL);
  if (result == CUDA_SUCCESS)
    result = DYNAMO_DRIVER(cuMemMap, address, bytes, zero, handle, 0ULL);
  auto* start = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  auto memory = own_on_gpu(gpu, start, [=, is_mapped = result == CUDA_SUCCESS](std::byte*) {
    if (is_mapped)
      DYNAMO_DRIVER(cuMemUnmap, address, bytes);
    if (address != 0)
      DYNAMO_DRIVER(cuMemAddressFree, address, bytes);
    DYNAMO_DRIVER(cuMemRelease, handle);
  });
  DYNAMO_RETURN_IF_ERROR(check_driver(result, "map"));
  const CUmemAccessDesc access{properties_on(gpu).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  DYNAMO_RETURN_IF_ERROR(check_driver(DYNAMO_DRIVER(cuMemSetAccess, address, bytes, &access, std::size_t{1}), "reach"));
  return memory;
}

}  // namespace

bool supports_fabric(int gpu) {
  CUdevice device = 0;
  int answer = 0;
  return DYNAMO_DRIVER(cuDeviceGet, &device, gpu) == CUDA_SUCCESS &&
         DYNAMO_DRIVER(cuDeviceGetAttribute, &answer, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, device) ==
             CUDA_SUCCESS &&
         answer != 0;
}

absl::StatusOr<memory_owner> allocate_in_fabric(int gpu, std::size_t bytes) {
  DYNAMO_ASSIGN_OR_RETURN(bytes, whole_pages(gpu, bytes));
  auto properties = properties_on(gpu);
  properties.allocFlags.gpuDirectRDMACapable = 1;  // For readers outside the domain.
  CUmemGenericAllocationHandle handle = 0;
  DYNAMO_RETURN_IF_ERROR(check_driver(DYNAMO_DRIVER(cuMemCreate, &handle, bytes, &properties, 0ULL), "provide"));
  return map_handle(gpu, handle, bytes);
}

std::optional<CUmemFabricHandle> export_to_fabric(std::byte* memory) {
  CUmemGenericAllocationHandle handle = 0;
  if (DYNAMO_DRIVER(cuMemRetainAllocationHandle, &handle, static_cast<void*>(memory)) != CUDA_SUCCESS)
    return std::nullopt;
  CUmemFabricHandle exported{};
  const auto result = DYNAMO_DRIVER(cuMemExportToShareableHandle, static_cast<void*>(&exported), handle,
                                    CU_MEM_HANDLE_TYPE_FABRIC, 0ULL);
  DYNAMO_DRIVER(cuMemRelease, handle);
  return result == CUDA_SUCCESS ? std::optional{exported} : std::nullopt;
}

absl::StatusOr<memory_owner> import_from_fabric(int gpu, CUmemFabricHandle handle, std::size_t bytes) {
  DYNAMO_ASSIGN_OR_RETURN(bytes, whole_pages(gpu, bytes));
  CUmemGenericAllocationHandle imported = 0;
  DYNAMO_RETURN_IF_ERROR(check_driver(
      DYNAMO_DRIVER(cuMemImportFromShareableHandle, &imported, static_cast<void*>(&handle), CU_MEM_HANDLE_TYPE_FABRIC),
      "import"));
  return map_handle(gpu, imported, bytes);
}

#undef DYNAMO_DRIVER

}  // namespace dynamo::cuda
