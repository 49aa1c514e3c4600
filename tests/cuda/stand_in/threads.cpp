#include "threads.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "kernels/dtype.hpp"

// Saves the registers that a call must keep, and goes on from another such stack. swapcontext would make a system call.
extern "C" void dynamo_switch_stack(void** save, void* next);
asm(R"(
  .pushsection .text
  .hidden dynamo_switch_stack
  .globl dynamo_switch_stack
dynamo_switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace dynamo::stand_in {
namespace {

constexpr int lanes = 32;
constexpr int most_threads = 1024;
constexpr std::size_t stack_bytes = (64 << 10) + 64;  // The odd line spreads the stacks over the cache.
constexpr std::size_t most_shared_bytes = 99 << 10;   // On the smallest GPUs that are supported.

enum class stop : std::uint8_t { running, exchange, matrices, product, barrier, done };

struct pending_copy {
  void* to;
  const void* from;
  int bytes;
  std::size_t group;
};

struct fiber {
  void* stack = nullptr;
  stop state = stop::done;
  std::vector<pending_copy> copies;
  std::size_t closed_groups = 0;
};

/// What the lanes of the running warp have brought. There are two, since a lane brings its next before the last has
/// taken from the one before.
struct meeting {
  std::array<std::uint64_t, lanes> values;
  std::array<std::array<std::uint16_t, 8>, lanes> rows;
  std::array<std::array<float, 16>, 16> a;
  std::array<std::array<float, 16>, 8> b;  // By column.
};

class block_runner {
public:
  block_runner()
      : stacks_{static_cast<std::byte*>(::mmap(nullptr, most_threads * stack_bytes, PROT_READ | PROT_WRITE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))} {}
  block_runner(const block_runner&) = delete;
  block_runner& operator=(const block_runner&) = delete;
  ~block_runner() { ::munmap(stacks_, most_threads * stack_bytes); }

  void run_grid(const std::function<void()>& kernel, dim3 blocks, int threads, std::size_t shared_bytes);

  [[gnu::no_sanitize("address")]] const meeting& wait(stop why) {
    const auto& met = brought();
    own->state = why;
    dynamo_switch_stack(&own->stack, scheduler_);
    return met;
  }

  meeting& brought() { return meetings_[round_ % 2]; }

  fiber* own = nullptr;
  std::span<std::byte> shared;
  bool spoils_f16_products = false;

private:
  static void fiber_main();
  void run_block(int threads);
  stop run_warp(int warp);

  std::byte* stacks_;
  void* scheduler_ = nullptr;
  std::vector<fiber> fibers_{most_threads};
  const std::function<void()>* kernel_ = nullptr;
  std::array<meeting, 2> meetings_{};
  unsigned round_ = 0;
  bool backwards_ = false;
};

thread_local block_runner* runner = nullptr;

void block_runner::fiber_main() {
  while (true) {
    (*runner->kernel_)();
    require(runner->own->copies.empty(), "a thread ends with copies in flight");
    runner->wait(stop::done);
  }
}

[[gnu::no_sanitize("address")]] stop block_runner::run_warp(int warp) {
  auto* first = &fibers_[warp * lanes];
  while (true) {
    for (int turn = 0; turn < lanes; ++turn) {
      const int lane = backwards_ ? lanes - 1 - turn : turn;
      own = first + lane;
      threadIdx.x = warp * lanes + lane;
      if (own->state != stop::done)
        dynamo_switch_stack(&scheduler_, own->stack);
    }
    ++round_;
    for (int lane = 1; lane < lanes; ++lane)
      require(first[lane].state == first->state, "the lanes of a warp have parted ways");
    if (first->state >= stop::barrier)
      return first->state;
  }
}

void block_runner::run_block(int threads) {
  std::ranges::fill(shared, std::byte{0xFF});
  for (int thread = 0; thread < threads; ++thread) {
    auto& each = fibers_[thread];
    each.state = stop::running;
    if (each.stack != nullptr)
      continue;
    // Six registers, the address to go on at, and the place of a return address.
    auto* frame = reinterpret_cast<void**>(stacks_ + (thread + 1) * stack_bytes) - 8;
    frame[6] = reinterpret_cast<void*>(&fiber_main);
    each.stack = frame;
  }
  backwards_ = !backwards_;
  const int warps = threads / lanes;
  for (int waiting = warps; waiting > 0;) {
    waiting = 0;
    for (int turn = 0; turn < warps; ++turn)
      waiting += run_warp(backwards_ ? warps - 1 - turn : turn) == stop::barrier ? 1 : 0;
    require(waiting == 0 || waiting == warps, "some warps miss a barrier");
  }
}

void block_runner::run_grid(const std::function<void()>& kernel, dim3 blocks, int threads, std::size_t shared_bytes) {
  std::vector<std::byte> memory(shared_bytes);
  shared = memory;
  kernel_ = &kernel;
  spoils_f16_products = is_broken("f16_products");
  gridDim = {blocks.x, blocks.y, blocks.z};
  blockDim = {static_cast<unsigned>(threads), 1, 1};
  for (blockIdx.z = 0; blockIdx.z < blocks.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x)
        run_block(threads);
}

bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

bool is_shared(const void* address) {
  return address >= runner->shared.data() && address < runner->shared.data() + runner->shared.size();
}

}  // namespace

cudaError_t launch(std::function<void()> kernel, dim3 blocks, int threads, std::size_t shared_bytes,
                   cudaStream_t stream) {
  if (threads < 1 || threads > most_threads || threads % lanes != 0 || shared_bytes > most_shared_bytes ||
      std::min({blocks.x, blocks.y, blocks.z}) < 1 || std::max(blocks.y, blocks.z) > 65535)
    return cudaErrorInvalidConfiguration;
  return enqueue(stream, [=, kernel = std::move(kernel)] {
    thread_local block_runner own;
    runner = &own;
    if (!is_broken("kernels"))
      own.run_grid(kernel, blocks, threads, shared_bytes);
  });
}

std::byte* shared_memory() {
  return runner->shared.data();
}

void sync_block() {
  runner->wait(stop::barrier);
}

[[gnu::no_sanitize("address")]] std::uint64_t exchange(std::uint64_t value, int lane) {
  require(lane >= 0 && lane < lanes, "there is no such lane");
  runner->brought().values[threadIdx.x % lanes] = value;
  return runner->wait(stop::exchange).values[lane];
}

void copy_later(void* to, const void* from, int bytes) {
  require(is_aligned(to) && is_aligned(from) && is_shared(to) && !is_shared(from) && bytes >= 0 && bytes <= 16,
          "a bad cp.async");
  std::memset(to, 0xFF, 16);
  runner->own->copies.push_back({to, from, bytes, runner->own->closed_groups});
}

void close_copies() {
  ++runner->own->closed_groups;
}

void await_copies(std::size_t open) {
  std::erase_if(runner->own->copies, [&](const pending_copy& copy) {
    if (copy.group + open >= runner->own->closed_groups)
      return false;
    std::memset(copy.to, 0, 16);
    if (copy.bytes > 0)
      std::memcpy(copy.to, copy.from, copy.bytes);
    return true;
  });
}

void load_matrices(bool turned, std::uint32_t (&pairs)[4], const void* row) {
  require(is_aligned(row) && is_shared(row), "a bad ldmatrix");
  const unsigned lane = threadIdx.x % lanes;
  std::memcpy(runner->brought().rows[lane].data(), row, 16);
  const auto& rows = runner->wait(stop::matrices).rows;
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](unsigned i) -> std::uint32_t {
      return turned ? rows[8 * matrix + i][lane / 4] : rows[8 * matrix + lane / 4][i];
    };
    pairs[matrix] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16U;
  }
}

[[gnu::no_sanitize("address", "undefined")]] void multiply_add(bool is_bf16, float (&sums)[4],
                                                               const std::uint32_t (&a)[4], std::uint32_t b0,
                                                               std::uint32_t b1) {
  const unsigned group = threadIdx.x % lanes / 4;
  const unsigned pair = threadIdx.x % 4 * 2;
  auto& brought = runner->brought();
  const std::uint32_t words[] = {a[0], a[1], a[2], a[3], b0, b1};
  for (unsigned word = 0; word < 6; ++word) {
    float* to =
        word < 4 ? &brought.a[group + word % 2 * 8][pair + word / 2 * 8] : &brought.b[group][pair + word % 2 * 8];
    for (unsigned half = 0; half < 2; ++half) {
      const auto bits = static_cast<std::uint16_t>(words[word] >> 16 * half);
      to[half] = is_bf16 ? std::bit_cast<float>(std::uint32_t{bits} << 16U) : f16_to_float(bits);
    }
  }
  const auto& met = runner->wait(stop::product);
  for (unsigned k = !is_bf16 && runner->spoils_f16_products ? 4 : 0; k < 16; ++k)
    for (unsigned i = 0; i < 4; ++i)
      sums[i] += met.a[group + i / 2 * 8][k] * met.b[pair + i % 2][k];
}

}  // namespace dynamo::stand_in
