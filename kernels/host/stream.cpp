#include "kernels/host/stream.hpp"

#include <utility>

namespace dynamo::host {

stream::stream() {
  constexpr std::size_t operations_per_step = 2048;  // Enough for 250 layers.
  for (auto* each : {&recording_, &waiting_, &running_})
    each->operations.reserve(operations_per_step);
  thread_ = std::thread{[this] { serve(); }};
}

stream::~stream() {
  {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void stream::fence(backend::fence_callback passed) {
  recording_.passed = std::move(passed);
  {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [this] { return !has_waiting_; });
    std::swap(recording_, waiting_);
    has_waiting_ = true;
  }
  changed_.notify_all();
}

void stream::synchronize() {
  std::unique_lock lock{mutex_};
  changed_.wait(lock, [this] { return !has_waiting_ && !is_running_; });
}

void stream::serve() {
  std::unique_lock lock{mutex_};
  while (true) {
    changed_.wait(lock, [this] { return has_waiting_ || stopping_; });
    if (!has_waiting_)
      return;
    std::swap(waiting_, running_);
    has_waiting_ = false;
    is_running_ = true;
    lock.unlock();
    changed_.notify_all();

    for (const auto& next : running_.operations)
      if (status_.ok())
        next.run(next.closure.data());
    running_.operations.clear();
    std::exchange(running_.passed, nullptr)(status_);

    lock.lock();
    is_running_ = false;
    changed_.notify_all();
  }
}

}  // namespace dynamo::host
