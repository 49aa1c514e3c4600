#include "kernels/cpu/thread_pool.hpp"

#include <hwy/cache_control.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <limits>

namespace dynamo::cpu {
namespace {

/// Longer than the gaps between the loops of a step, and about what it costs to sleep and be woken.
constexpr std::chrono::microseconds spin_time{50};

}  // namespace

void stay_on_cores(std::span<const int> cores) {
  cpu_set_t set{};
  for (const int core : cores)
    CPU_SET(core, &set);
  if (!cores.empty())
    ::sched_setaffinity(0, sizeof set, &set);
}

void thread_pool::counter::add(std::uint32_t amount) {
  value_ += amount;
  if (sleepers_ > 0)
    ::syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, std::numeric_limits<int>::max());
}

std::uint32_t thread_pool::counter::await_change(std::uint32_t seen, bool may_spin) {
  if (may_spin) {
    const auto deadline = std::chrono::steady_clock::now() + spin_time;
    while (value_ == seen && std::chrono::steady_clock::now() < deadline)
      hwy::Pause();
  }
  while (value_ == seen) {
    ++sleepers_;
    ::syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, seen, nullptr);
    --sleepers_;
  }
  return value_;
}

void thread_pool::share::assign(int first, int end) {
  range_.store({first, end}, std::memory_order_release);
}

std::optional<int> thread_pool::share::take(bool from_front) {
  for (range left = range_; left.first < left.end;) {
    const auto rest = from_front ? range{left.first + 1, left.end} : range{left.first, left.end - 1};
    if (range_.compare_exchange_weak(left, rest))
      return from_front ? left.first : rest.end;
  }
  return std::nullopt;
}

thread_pool::thread_pool(int threads, const std::vector<int>& cores, bool may_spin)
    : may_spin_{may_spin}, shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread, cores] {
      stay_on_cores(cores);
      for (std::uint32_t seen = 0; !stopping_;) {
        seen = loops_started_.await_change(seen, may_spin_);
        work(thread);
      }
    });
  }
}

thread_pool::~thread_pool() {
  stopping_ = true;
  loops_started_.add(1);
  for (auto& helper : helpers_)
    helper.join();
}

void thread_pool::run_erased(int tasks, const void* body, trampoline call) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task)
      call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  const std::uint32_t all_done = tasks_done_.value() + tasks;
  // Rounded up, so that the caller, who starts first, has the larger share.
  const auto boundary = [&](std::int64_t thread) {
    return static_cast<int>((thread * tasks + threads() - 1) / threads());
  };
  for (int thread = 0; thread < threads(); ++thread)
    shares_[thread].assign(boundary(thread), boundary(thread + 1));
  loops_started_.add(1);
  work(0);
  for (auto done = tasks_done_.value(); done != all_done;)
    done = tasks_done_.await_change(done, may_spin_);
}

void thread_pool::work(int thread) {
  std::uint32_t done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    auto& tasks = shares_[(thread + offset) % threads()];
    while (const auto task = tasks.take(offset == 0)) {
      call_(body_, *task, thread);
      ++done;
    }
  }
  if (done > 0)
    tasks_done_.add(done);
}

}  // namespace dynamo::cpu
