#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <thread>

#include "kernels/cuda/runtime.hpp"
#include "transport/cuda/links.hpp"

namespace dynamo::cuda {
namespace {

/// Only replicas of several ranks need the library, so it is loaded when the first of them starts.
const absl::StatusOr<void*>& nccl_library() {
  static const auto* library = new auto{[]() -> absl::StatusOr<void*> {
    void* handle = ::dlopen(DYNAMO_NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr || ::dlsym(handle, "ncclGetLastError") == nullptr)  // The newest function that is used.
      return make_error(absl::StatusCode::kFailedPrecondition, "NCCL 2.13 or later cannot be loaded: {}", ::dlerror());
    return handle;
  }()};
  return *library;
}

// For a library that has been loaded.
#define DYNAMO_NCCL(name)                                                                             \
  [] {                                                                                                \
    static auto* const function = reinterpret_cast<decltype(name)*>(::dlsym(*nccl_library(), #name)); \
    return function;                                                                                  \
  }()

absl::Status check_nccl(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess)
    return absl::OkStatus();
  return make_error(absl::StatusCode::kInternal, "NCCL cannot {}: {}; {}", what,
                    DYNAMO_NCCL(ncclGetErrorString)(result), DYNAMO_NCCL(ncclGetLastError)(nullptr));
}

ncclDataType_t type_of(number_array numbers) {
  return numbers.is_bf16 ? ncclBfloat16 : ncclFloat32;
}

void* element_of(number_array numbers, std::size_t index) {
  return static_cast<std::byte*>(numbers.data) + index * (numbers.is_bf16 ? 2 : 4);
}

bool are_equal(std::span<const std::size_t> counts) {
  return std::ranges::count(counts, counts.front()) == std::ssize(counts);
}

class nccl_communicator final : public communicator {
public:
  nccl_communicator(ncclComm_t group, cudaStream_t stream, int own, int count)
      : communicator{own, count}, group_{group}, stream_{stream} {}

  // The other ranks may be gone by now, and only an abort does without them.
  ~nccl_communicator() override { nccl_communicator::abort(); }

  absl::Status all_reduce(number_array numbers, std::size_t count) override {
    return run([&] {
      return DYNAMO_NCCL(ncclAllReduce)(numbers.data, numbers.data, count, type_of(numbers), ncclSum, group_, stream_);
    });
  }

  absl::Status all_gather(number_array numbers, std::span<const std::size_t> counts) override {
    return run([&] {
      if (are_equal(counts))
        return DYNAMO_NCCL(ncclAllGather)(element_of(numbers, member() * counts[0]), numbers.data, counts[0],
                                          type_of(numbers), group_, stream_);
      return for_each_part(numbers, counts, [&](void* part, int owner) {
        return DYNAMO_NCCL(ncclBroadcast)(part, part, counts[owner], type_of(numbers), owner, group_, stream_);
      });
    });
  }

  absl::Status reduce_scatter(number_array numbers, std::span<const std::size_t> counts) override {
    return run([&] {
      if (are_equal(counts))
        return DYNAMO_NCCL(ncclReduceScatter)(numbers.data, element_of(numbers, member() * counts[0]), counts[0],
                                              type_of(numbers), ncclSum, group_, stream_);
      return for_each_part(numbers, counts, [&](void* part, int owner) {
        return DYNAMO_NCCL(ncclReduce)(part, part, counts[owner], type_of(numbers), ncclSum, owner, group_, stream_);
      });
    });
  }

  // NCCL releases its kernels at once, but does not return while a CUDA graph refers to the communicator, and must not
  // be called during another call.
  void abort() override {
    if (!is_aborted_.exchange(true))
      aborter_ = std::jthread{[this] {
        {
          const std::lock_guard await_call{mutex_};
        }
        DYNAMO_NCCL(ncclCommAbort)(group_);
      }};
  }

private:
  template <class Call>
  absl::Status run(Call call) {
    const std::lock_guard lock{mutex_};
    if (is_aborted_)
      return absl::CancelledError("the ranks have been given up");
    return check_nccl(call(), "queue an operation");
  }

  /// The operations become one.
  template <class Call>
  static ncclResult_t for_each_part(number_array numbers, std::span<const std::size_t> counts, Call call) {
    auto result = DYNAMO_NCCL(ncclGroupStart)();
    if (result != ncclSuccess)
      return result;
    std::size_t first = 0;
    for (int owner = 0; owner < std::ssize(counts) && result == ncclSuccess; first += counts[owner++])
      if (counts[owner] > 0)
        result = call(element_of(numbers, first), owner);
    const auto ended = DYNAMO_NCCL(ncclGroupEnd)();
    return result == ncclSuccess ? ended : result;
  }

  ncclComm_t group_;
  cudaStream_t stream_;
  std::mutex mutex_;
  std::atomic<bool> is_aborted_ = false;
  std::jthread aborter_;
};

}  // namespace

int nccl_version() {
  int version = 0;
  if (nccl_library().ok())
    DYNAMO_NCCL(ncclGetVersion)(&version);
  return version;
}

absl::StatusOr<std::string> make_nccl_id() {
  DYNAMO_RETURN_IF_ERROR(nccl_library().status());
  ncclUniqueId id{};
  DYNAMO_RETURN_IF_ERROR(check_nccl(DYNAMO_NCCL(ncclGetUniqueId)(&id), "start"));
  return std::string{id.internal, sizeof id.internal};
}

absl::StatusOr<std::unique_ptr<communicator>> join_nccl(int gpu, cudaStream_t stream, const std::string& id, int member,
                                                        int members) {
  DYNAMO_RETURN_IF_ERROR(nccl_library().status());
  ncclUniqueId unique{};
  if (id.size() != sizeof unique.internal)
    return invalid("another rank's NCCL id is malformed");
  id.copy(unique.internal, id.size());
  DYNAMO_RETURN_IF_ERROR(use_gpu(gpu));
  ncclComm_t group = nullptr;
  DYNAMO_RETURN_IF_ERROR(
      check_nccl(DYNAMO_NCCL(ncclCommInitRank)(&group, members, unique, member), "join the other ranks"));
  return std::make_unique<nccl_communicator>(group, stream, member, members);
}

#undef DYNAMO_NCCL

}  // namespace dynamo::cuda
