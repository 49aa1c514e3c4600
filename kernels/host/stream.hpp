#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <new>
#include <thread>
#include <type_traits>
#include <vector>

#include "kernels/backend.hpp"

namespace dynamo::host {

/// The stream of a back end that computes on the host: operations are recorded, and a fence hands them to a thread.
class stream {
public:
  stream();
  stream(const stream&) = delete;
  stream& operator=(const stream&) = delete;
  ~stream();

  template <class Function>
  void enqueue(const Function& function) {
    static_assert(std::is_trivially_copyable_v<Function> && sizeof(Function) <= sizeof(operation::closure));
    auto& added = recording_.operations.emplace_back();
    new (added.closure.data()) Function{function};
    added.run = [](const void* closure) { (*static_cast<const Function*>(closure))(); };
  }

  /// For an operation. After an error no more operations run, and every fence reports it.
  void check(const absl::Status& status) { status_.Update(status); }

  /// Waits only if the thread has yet to start on the fence before.
  void fence(backend::fence_callback passed);
  void synchronize();

private:
  /// A closure held in place, where std::function would allocate.
  struct operation {
    alignas(std::max_align_t) std::array<std::byte, 168> closure;
    void (*run)(const void* closure);
  };

  struct submission {
    std::vector<operation> operations;
    backend::fence_callback passed;
  };

  void serve();

  // The three trade places, so their capacity is kept.
  submission recording_;
  submission waiting_;
  submission running_;
  absl::Status status_;  // The thread's.

  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_waiting_ = false;
  bool is_running_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace dynamo::host
