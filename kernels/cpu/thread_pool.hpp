#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <thread>
#include <vector>

namespace dynamo::cpu {

/// Keeps the calling thread on `cores`. With none, or none that this process may use, it stays where it is.
void stay_on_cores(std::span<const int> cores);

/// Runs loops in parallel on the calling thread and `threads - 1` helpers.
///
/// Each thread starts on a contiguous share of the tasks, which keeps its reads sequential, and then takes tasks from
/// the end of the others' shares. A loop waits for its tasks and not for threads, so a helper that is asleep or has
/// lost its core holds up nothing but a task that it has begun.
class thread_pool {
public:
  /// The helpers stay on `cores`. With `may_spin`, a thread polls for some microseconds before it sleeps.
  thread_pool(int threads, const std::vector<int>& cores, bool may_spin);
  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;
  ~thread_pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  /// Calls `body(task, thread)` for each task below `tasks`, and returns when all are done. `thread` is below
  /// `threads()`, for choosing scratch memory. One loop runs at a time.
  template <class Body>
  void run(int tasks, const Body& body) {
    run_erased(tasks, &body,
               [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); });
  }

private:
  using trampoline = void (*)(const void* body, int task, int thread);

  /// A number that threads can sleep on.
  class alignas(64) counter {
  public:
    std::uint32_t value() const { return value_.load(); }
    void add(std::uint32_t amount);
    /// Returns the new value.
    std::uint32_t await_change(std::uint32_t seen, bool may_spin);

  private:
    std::atomic<std::uint32_t> value_ = 0;
    std::atomic<int> sleepers_ = 0;
  };

  /// A range of tasks that nobody has begun.
  class alignas(64) share {
  public:
    void assign(int first, int end);
    std::optional<int> take(bool from_front);

  private:
    struct alignas(8) range {
      int first;
      int end;
    };
    std::atomic<range> range_{range{0, 0}};
  };

  void run_erased(int tasks, const void* body, trampoline call);
  void work(int thread);

  bool may_spin_;
  const void* body_ = nullptr;  ///< Read only by a thread that holds a task, so never while it changes.
  trampoline call_ = nullptr;
  std::vector<share> shares_;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> helpers_;
  counter loops_started_;
  counter tasks_done_;
};

}  // namespace dynamo::cpu
