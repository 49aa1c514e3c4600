#pragma once

#include <algorithm>
#include <chrono>

#include "base/types.hpp"

namespace dynamo {

/// Decides when to ping a process, and when it has been silent too long. Silence is counted in pings and not by the
/// clock, so time in which the asker was itself stopped or suspended does not count.
class heartbeat {
public:
  /// Added to the timeout until the first answer, since starting a program on a loaded host is slow.
  static constexpr std::chrono::seconds start_allowance{20};

  enum class verdict : std::uint8_t { wait, ping, frozen };

  heartbeat(time_point::duration timeout, time_point now)
      : period_{std::clamp<time_point::duration>(timeout / 8, std::chrono::milliseconds{1}, longest_period)},
        timeout_{timeout},
        patience_{timeout + start_allowance},
        due_{now} {}

  time_point due() const { return due_; }

  verdict tick(time_point now) {
    if (now < due_)
      return verdict::wait;
    // Keeps to the beat, unless a whole one has been missed.
    due_ = now < due_ + period_ ? due_ + period_ : now + period_;
    if (patience_ <= time_point::duration::zero())
      return verdict::frozen;
    patience_ -= period_;
    return verdict::ping;
  }

  void on_answer() { patience_ = timeout_; }

private:
  static constexpr std::chrono::milliseconds longest_period{250};

  time_point::duration period_;
  time_point::duration timeout_;
  time_point::duration patience_;
  time_point due_;
};

}  // namespace dynamo
