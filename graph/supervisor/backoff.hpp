#pragma once

#include <algorithm>
#include <chrono>

namespace dynamo {

/// Paces the restarts of one place in a node.
class backoff {
public:
  /// A replica that has been ready for this long has had a good life.
  static constexpr std::chrono::seconds settling_time{10};
  static constexpr int short_lives_in_a_loop = 5;

  /// Counts a death, and returns how long to wait before the next life.
  std::chrono::milliseconds after_death(std::chrono::milliseconds base) {
    short_lives_ = settled_ ? 0 : std::min(short_lives_ + 1, short_lives_in_a_loop);
    settled_ = false;
    const auto wait = base * factor_;
    factor_ = std::clamp(2 * factor_, 1, max_factor);
    return wait;
  }

  /// The present life has been ready for `settling_time`.
  void settle() {
    *this = {};
    settled_ = true;
  }

  bool crash_loop() const { return short_lives_ == short_lives_in_a_loop; }

private:
  static constexpr int max_factor = 256;

  int factor_ = 0;
  int short_lives_ = 0;
  bool settled_ = false;
};

}  // namespace dynamo
