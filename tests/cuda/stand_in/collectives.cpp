// NCCL, between the threads or processes of this host, through shared memory.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <random>
#include <thread>

#include "kernels/dtype.hpp"
#include "machine.hpp"

namespace dynamo::stand_in {
namespace {

struct round_table {
  struct seat {
    std::atomic<std::uint64_t> arrivals;
    int gpu;
    std::array<std::size_t, 3> call;
    std::array<std::byte, 16 << 20> brought;
  };

  std::array<seat, 4> seats;
};

struct table_member {
  table_member(round_table* mapped, int own, int count) : table{mapped}, member{own}, members{count} {}
  table_member(const table_member&) = delete;
  table_member& operator=(const table_member&) = delete;
  ~table_member() { ::munmap(table, sizeof *table); }

  /// False after an abort.
  bool await_all() const {
    const auto round = ++table->seats[member].arrivals;
    for (int other = 0; other < members; ++other)
      while (table->seats[other].arrivals < round && !is_aborted)
        std::this_thread::sleep_for(std::chrono::microseconds{20});
    return !is_aborted;
  }

  round_table* table;
  int member;
  int members;
  std::atomic<bool> is_aborted = false;
};

enum class collective : std::uint8_t { all_reduce, all_gather, reduce_scatter, broadcast, reduce };

}  // namespace
}  // namespace dynamo::stand_in

using namespace dynamo::stand_in;

struct ncclComm {
  std::shared_ptr<table_member> self;
};

namespace {

void take_result(const table_member& self, collective what, std::byte* to, std::size_t count, dynamo::dtype type,
                 int root) {
  const std::size_t bytes = count * size_of(type);
  const auto& seats = self.table->seats;
  if (what == collective::all_gather || what == collective::broadcast) {
    for (int other = 0; other < (what == collective::broadcast ? 1 : self.members); ++other)
      std::memcpy(to + other * bytes, seats[what == collective::broadcast ? root : other].brought.data(), bytes);
    return;
  }
  const std::size_t first = what == collective::reduce_scatter ? self.member * count : 0;
  for (std::size_t i = 0; i < count && (what != collective::reduce || self.member == root); ++i) {
    float sum = 0;
    for (int other = 0; other < self.members; ++other)
      sum += load_element(type, seats[other].brought.data(), first + i);
    if (type == dynamo::dtype::f32)
      reinterpret_cast<float*>(to)[i] = sum;
    else
      reinterpret_cast<std::uint16_t*>(to)[i] = dynamo::float_to_bf16(sum);
  }
}

ncclResult_t queue_collective(collective what, const void* from, void* to, std::size_t count, ncclDataType_t numbers,
                              int root, ncclComm_t group, cudaStream_t stream) {
  const auto type = numbers == ncclBfloat16 ? dynamo::dtype::bf16 : dynamo::dtype::f32;
  const std::size_t bytes = count * size_of(type) * (what == collective::reduce_scatter ? group->self->members : 1);
  require(kind_of(from, bytes) == memory_kind::device && bytes <= sizeof(round_table::seat::brought),
          "a bad buffer for NCCL");
  const auto error = enqueue(stream, [=, self = group->self] {
    auto& own = self->table->seats[self->member];
    own.call = {static_cast<std::size_t>(what), bytes, static_cast<std::size_t>(root)};
    std::memcpy(own.brought.data(), from, bytes);
    if (!self->await_all())
      return;
    require(self->table->seats[0].call == own.call, "the ranks make different calls");
    take_result(*self, what, static_cast<std::byte*>(to), count, type, root);
    self->await_all();
  });
  return error == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ncclResult_t ncclGetVersion(int* version) {
  *version = 1;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) {
  return "an error of the stand-in";
}

const char* ncclGetLastError(ncclComm_t /*group*/) {
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  const auto name = "/dynamo-stand-in-" + std::to_string(::getpid()) + "-" + std::to_string(std::random_device{}());
  name.copy(id->internal, name.size());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* group, int members, ncclUniqueId id, int member) {
  const int file = ::shm_open(id.internal, O_CREAT | O_RDWR, 0600);
  require(file >= 0 && ::ftruncate(file, sizeof(round_table)) == 0 && members <= 4, "there is no memory to share");
  auto* table =
      static_cast<round_table*>(::mmap(nullptr, sizeof(round_table), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  ::close(file);
  *group = new ncclComm{std::make_shared<table_member>(table, member, members)};
  table->seats[member].gpu = current_gpu();
  (*group)->self->await_all();
  ::shm_unlink(id.internal);
  for (int other = 0; other < member; ++other)
    require(table->seats[other].gpu != current_gpu(), "two ranks share a GPU");
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t group) {
  group->self->is_aborted = true;
  delete group;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t /*sum*/,
                           ncclComm_t group, cudaStream_t stream) {
  return queue_collective(collective::all_reduce, from, to, count, type, 0, group, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclComm_t group,
                           cudaStream_t stream) {
  return queue_collective(collective::all_gather, from, to, count, type, 0, group, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t /*sum*/,
                               ncclComm_t group, cudaStream_t stream) {
  return queue_collective(collective::reduce_scatter, from, to, count, type, 0, group, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type, int root,
                           ncclComm_t group, cudaStream_t stream) {
  return queue_collective(collective::broadcast, from, to, count, type, root, group, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t /*sum*/,
                        int root, ncclComm_t group, cudaStream_t stream) {
  return queue_collective(collective::reduce, from, to, count, type, root, group, stream);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
