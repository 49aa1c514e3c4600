#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <tuple>
#include <vector>

#include "base/types.hpp"

namespace dynamo::sim {

/// Runs tasks in order of time, and those of one moment in the order in which they were set.
class virtual_clock {
public:
  /// Away from zero, which some code takes for "never".
  static constexpr time_point origin{std::chrono::hours{24}};

  time_point now() const { return now_; }
  double seconds() const { return to_seconds(now_ - origin); }

  /// The task is dropped if `stopped`, which must outlast it, is true when its time comes.
  void after(time_point::duration delay, std::function<void()> task, const bool* stopped = nullptr) {
    if (free_.empty()) {
      free_.push_back(static_cast<std::uint32_t>(tasks_.size()));
      tasks_.emplace_back();
    }
    tasks_[free_.back()] = {std::move(task), stopped};
    timers_.push_back({now_ + std::max(delay, time_point::duration::zero()), ++serial_, free_.back()});
    free_.pop_back();
    std::ranges::push_heap(timers_, is_later{});
  }

  /// Moves on to the next task and runs it. False if there is none.
  bool advance() {
    if (timers_.empty())
      return false;
    std::ranges::pop_heap(timers_, is_later{});
    const auto next = timers_.back();
    timers_.pop_back();
    now_ = next.due;
    const auto [task, stopped] = std::move(tasks_[next.place]);
    free_.push_back(next.place);
    if (stopped == nullptr || !*stopped)
      task();
    return true;
  }

private:
  struct timer {
    time_point due;
    std::uint64_t serial = 0;
    std::uint32_t place = 0;
  };

  struct is_later {
    bool operator()(const timer& a, const timer& b) const {
      return std::tie(a.due, a.serial) > std::tie(b.due, b.serial);
    }
  };

  time_point now_ = origin;
  std::uint64_t serial_ = 0;
  std::vector<timer> timers_;  // A heap. The tasks are apart, so that it moves little.
  std::vector<std::pair<std::function<void()>, const bool*>> tasks_;
  std::vector<std::uint32_t> free_;
};

}  // namespace dynamo::sim
