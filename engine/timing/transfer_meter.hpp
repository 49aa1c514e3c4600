#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/types.hpp"

namespace dynamo {

/// What the latest transfers from one source took. It forgets, so that a slow one does not rule out all others.
class transfer_meter {
public:
  /// The time is spread over at least `least_units`, so that the fixed delay of a few small transfers is not taken for
  /// their rate.
  explicit transfer_meter(double least_units = 256) : least_units_{least_units} {}

  /// Transfers that overlap share their time, so a burst's queue is not taken for slowness.
  void add(int units, time_point::duration took, time_point now) {
    if (units_ > 0)
      took = std::min(took, now - last_);
    const double kept = now - std::exchange(last_, now) < memory ? 1 - 1 / remembered : 0;
    seconds_ = seconds_ * kept + to_milliseconds(took) / 1000;
    units_ = units_ * kept + units;
  }

  /// 0 if there has been no transfer lately.
  double seconds_per_unit(time_point now) const {
    return now - last_ < memory ? seconds_ / std::max(units_, least_units_) : 0;
  }

private:
  static constexpr double remembered = 32;
  static constexpr std::chrono::seconds memory{30};

  double least_units_;
  double seconds_ = 0;  // These two are sums that fade.
  double units_ = 0;
  time_point last_;
};

}  // namespace dynamo
