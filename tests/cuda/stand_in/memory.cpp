// Memory, and the three ways of sharing it.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "machine.hpp"

// The linter has no <sanitizer/asan_interface.h>.
extern "C" void __asan_poison_memory_region(const volatile void* address, std::size_t bytes);
extern "C" void __asan_unpoison_memory_region(const volatile void* address, std::size_t bytes);

namespace dynamo::stand_in {
namespace {

constexpr std::size_t page = 4096;
constexpr int most_gpus = 4;

struct allocation {
  std::size_t bytes = 0;
  int gpu = -1;  // -1 for pinned memory.
  bool is_own = true;
  CUmemGenericAllocationHandle handle = 0;
  int file = -1;
};

/// A file that another process opens through /proc.
struct shared_file {
  int pid;
  int file;
  std::size_t bytes;
  int gpu;
};

/// What the driver's API calls physical memory.
struct physical_memory {
  shared_file source;
  int references = 1;
};

struct ledger {
  std::mutex mutex;
  std::map<std::byte*, allocation, std::less<>> live;
  std::array<int, most_gpus> keys{};
  std::array<std::array<std::atomic<bool>, most_gpus>, most_gpus> peers{};
};

ledger& books() {
  static auto* all = [] {
    auto* made = new ledger;
    for (auto& key : made->keys)
      key = ::pkey_alloc(0, PKEY_DISABLE_ACCESS);
    return made;
  }();
  return *all;
}

std::size_t whole(std::size_t bytes) {
  return (bytes + page - 1) / page * page;
}

void protect(void* start, std::size_t bytes, int gpu) {
  if (gpu >= 0 && books().keys[gpu] > 0)
    ::pkey_mprotect(start, whole(bytes), PROT_READ | PROT_WRITE, books().keys[gpu]);
}

std::byte* reserve(const allocation& facts) {
  const std::size_t all = whole(facts.bytes) + 2 * page;
  auto* start =
      static_cast<std::byte*>(::mmap(nullptr, all, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) + page;
  __asan_poison_memory_region(start - page, page);
  __asan_poison_memory_region(start + facts.bytes, all - page - facts.bytes);
  std::memset(start, 0xFF, std::min<std::size_t>(facts.bytes, 1 << 20));
  protect(start, facts.bytes, facts.gpu);
  const std::lock_guard lock{books().mutex};
  books().live[start] = facts;
  return start;
}

cudaError_t release(void* address) {
  drain_gpu();
  const std::lock_guard lock{books().mutex};
  const auto found = books().live.find(address);
  require(found != books().live.end(), "memory is freed that was not allocated");
  const std::size_t all = whole(found->second.bytes) + 2 * page;
  __asan_unpoison_memory_region(found->first - page, all);
  ::munmap(found->first - page, all);
  if (found->second.file >= 0)
    ::close(found->second.file);
  books().live.erase(found);
  return cudaSuccess;
}

allocation& allocation_at(void* address) {
  const std::lock_guard lock{books().mutex};
  const auto found = books().live.find(address);
  require(found != books().live.end(), "an address is not the start of an allocation");
  return found->second;
}

shared_file make_file(std::size_t bytes) {
  const shared_file made{::getpid(), ::memfd_create("gpu", MFD_CLOEXEC), whole(bytes), current_gpu()};
  require(::ftruncate(made.file, static_cast<off_t>(made.bytes)) == 0, "there is no memory to share");
  return made;
}

int open_file(const shared_file& source) {
  return ::open(("/proc/" + std::to_string(source.pid) + "/fd/" + std::to_string(source.file)).c_str(),
                O_RDWR | O_CLOEXEC);
}

void map_file(void* address, const shared_file& own, int protection) {
  require(::mmap(address, own.bytes, protection, MAP_SHARED | MAP_FIXED, own.file, 0) == address,
          "memory cannot be mapped");
}

std::size_t free_bytes() {
  std::size_t left = std::size_t(setting("memory", 256)) << 20U;
  const std::lock_guard lock{books().mutex};
  for (const auto& [start, each] : books().live)
    left -= each.gpu == current_gpu() && each.is_own ? std::min(each.bytes, left) : 0;
  return left;
}

// NOLINTBEGIN(performance-no-int-to-ptr)
physical_memory& physical(CUmemGenericAllocationHandle handle) {
  return *reinterpret_cast<physical_memory*>(handle);
}

void* pointer_of(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);
}
// NOLINTEND(performance-no-int-to-ptr)

/// The type makes sure that each has the signature of its namesake.
template <class Function>
void* as(Function* function) {
  return reinterpret_cast<void*>(function);
}

CUresult create_memory(CUmemGenericAllocationHandle* handle, std::size_t bytes, const CUmemAllocationProp* properties,
                       unsigned long long /*flags*/) {
  require(bytes % (2 * page) == 0 && properties->location.id == current_gpu(), "a bad cuMemCreate");
  if (bytes > free_bytes())
    return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new physical_memory{make_file(bytes)});
  return CUDA_SUCCESS;
}

CUresult import_memory(CUmemGenericAllocationHandle* handle, void* exported, CUmemAllocationHandleType /*type*/) {
  shared_file source{};
  std::memcpy(&source, exported, sizeof source);
  source.file = open_file(source);
  if (source.file < 0)
    return CUDA_ERROR_INVALID_HANDLE;
  source.gpu = -1;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new physical_memory{source});
  return CUDA_SUCCESS;
}

CUresult release_memory(CUmemGenericAllocationHandle handle) {
  if (--physical(handle).references == 0) {
    ::close(physical(handle).source.file);
    delete &physical(handle);
  }
  return CUDA_SUCCESS;
}

CUresult map_memory(CUdeviceptr address, std::size_t bytes, std::size_t offset, CUmemGenericAllocationHandle handle,
                    unsigned long long /*flags*/) {
  require(bytes == physical(handle).source.bytes && offset == 0, "memory is mapped in part");
  map_file(pointer_of(address), physical(handle).source, PROT_NONE);
  allocation_at(pointer_of(address)).handle = handle;
  allocation_at(pointer_of(address)).is_own = physical(handle).source.gpu >= 0;
  return CUDA_SUCCESS;
}

const std::map<std::string_view, void*>& driver_functions() {
  static const auto* all = new std::map<std::string_view, void*>{
      {"cuDeviceGet", as<decltype(cuDeviceGet)>([](CUdevice* device, int gpu) {
         *device = gpu;
         return CUDA_SUCCESS;
       })},
      {"cuDeviceGetAttribute", as<decltype(cuDeviceGetAttribute)>([](int* value, CUdevice_attribute, CUdevice) {
         *value = setting("fabric", 0);
         return CUDA_SUCCESS;
       })},
      {"cuMemGetAllocationGranularity",
       as<decltype(cuMemGetAllocationGranularity)>(
           [](std::size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
             *bytes = 2 * page;
             return CUDA_SUCCESS;
           })},
      {"cuMemCreate", as<decltype(cuMemCreate)>(create_memory)},
      {"cuMemImportFromShareableHandle", as<decltype(cuMemImportFromShareableHandle)>(import_memory)},
      {"cuMemRelease", as<decltype(cuMemRelease)>(release_memory)},
      {"cuMemMap", as<decltype(cuMemMap)>(map_memory)},
      {"cuMemAddressReserve", as<decltype(cuMemAddressReserve)>([](CUdeviceptr* address, std::size_t bytes, std::size_t,
                                                                   CUdeviceptr, unsigned long long) {
         *address = reinterpret_cast<CUdeviceptr>(reserve({bytes, current_gpu()}));
         return CUDA_SUCCESS;
       })},
      {"cuMemSetAccess", as<decltype(cuMemSetAccess)>(
                             [](CUdeviceptr address, std::size_t bytes, const CUmemAccessDesc* access, std::size_t) {
                               ::mprotect(pointer_of(address), bytes, PROT_READ | PROT_WRITE);
                               protect(pointer_of(address), bytes, access->location.id);
                               return CUDA_SUCCESS;
                             })},
      {"cuMemUnmap", as<decltype(cuMemUnmap)>([](CUdeviceptr address, std::size_t bytes) {
         ::mprotect(pointer_of(address), bytes, PROT_NONE);
         return CUDA_SUCCESS;
       })},
      {"cuMemAddressFree", as<decltype(cuMemAddressFree)>([](CUdeviceptr address, std::size_t) {
         release(pointer_of(address));
         return CUDA_SUCCESS;
       })},
      {"cuMemRetainAllocationHandle",
       as<decltype(cuMemRetainAllocationHandle)>([](CUmemGenericAllocationHandle* handle, void* address) {
         *handle = allocation_at(address).handle;
         if (*handle == 0)
           return CUDA_ERROR_INVALID_VALUE;
         ++physical(*handle).references;
         return CUDA_SUCCESS;
       })},
      {"cuMemExportToShareableHandle",
       as<decltype(cuMemExportToShareableHandle)>(
           [](void* to, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType, unsigned long long) {
             std::memcpy(to, &physical(handle).source, sizeof(shared_file));
             return CUDA_SUCCESS;
           })}};
  return *all;
}

}  // namespace

memory_kind kind_of(const void* address, std::size_t bytes) {
  const std::lock_guard lock{books().mutex};
  const auto after = books().live.upper_bound(address);
  if (after == books().live.begin())
    return memory_kind::pageable;
  const auto& [start, found] = *std::prev(after);
  if (static_cast<const std::byte*>(address) + bytes > start + found.bytes)
    return memory_kind::pageable;
  return found.gpu < 0 ? memory_kind::pinned : memory_kind::device;
}

gpu_access::gpu_access(int gpu) {
  for (int other = 0; other < most_gpus; ++other)
    if (books().keys[other] > 0 && (other == gpu || books().peers[gpu][other]))
      ::pkey_set(books().keys[other], 0);
}

gpu_access::~gpu_access() {
  for (const int key : books().keys)
    if (key > 0)
      ::pkey_set(key, PKEY_DISABLE_ACCESS);
}

}  // namespace dynamo::stand_in

using namespace dynamo::stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  const auto found = driver_functions().find(name);
  *function = found == driver_functions().end() ? nullptr : found->second;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = free_bytes();
  *total = std::size_t(setting("memory", 256)) << 20U;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  if (bytes > free_bytes())
    return cudaErrorMemoryAllocation;
  *address = reserve({bytes, current_gpu()});
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  current_gpu();
  *address = reserve({bytes});
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  return release(address);
}

cudaError_t cudaFreeHost(void* address) {
  return release(address);
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  require(kind_of(to, bytes) == memory_kind::device, "a bad cudaMemsetAsync");
  return enqueue(stream, [=] { std::memset(to, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind way, cudaStream_t stream) {
  require(kind_of(to, bytes) == (way == cudaMemcpyDeviceToHost ? memory_kind::pinned : memory_kind::device) &&
              kind_of(from, bytes) == (way == cudaMemcpyHostToDevice ? memory_kind::pinned : memory_kind::device),
          "a copy has the wrong direction, or memory that is not pinned");
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int gpu, int peer) {
  *can = gpu != peer ? setting("peers", 1) : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  if (peer == current_gpu() || setting("peers", 1) == 0)
    return cudaErrorPeerAccessUnsupported;
  return books().peers[current_gpu()][peer].exchange(true) ? cudaErrorPeerAccessAlreadyEnabled : cudaSuccess;
}

// Its content moves into a file.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  auto& own = allocation_at(address);
  require(own.handle == 0 && own.file < 0, "memory cannot be shared so");
  const auto made = make_file(own.bytes);
  {
    const gpu_access access{own.gpu};
    require(::write(made.file, address, own.bytes) >= 0, "memory cannot be shared");
  }
  map_file(address, made, PROT_READ | PROT_WRITE);
  protect(address, own.bytes, own.gpu);
  __asan_poison_memory_region(static_cast<std::byte*>(address) + own.bytes, made.bytes - own.bytes);
  own.file = made.file;
  std::memcpy(handle, &made, sizeof made);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  shared_file source{};
  std::memcpy(&source, &handle, sizeof source);
  require(source.pid != ::getpid(), "a process opens its own IPC handle");
  if (source.gpu != current_gpu() && setting("peers", 1) == 0)
    return cudaErrorPeerAccessUnsupported;
  source.file = open_file(source);
  if (source.file < 0)
    return cudaErrorMapBufferObjectFailed;
  *address = reserve({.bytes = source.bytes, .gpu = current_gpu(), .is_own = false, .file = source.file});
  map_file(*address, source, PROT_READ | PROT_WRITE);
  protect(*address, source.bytes, current_gpu());
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* address) {
  return release(address);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
