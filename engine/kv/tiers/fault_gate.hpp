#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "base/types.hpp"

namespace dynamo {

/// Keeps a source that has failed out of use for a while, and for twice as long each time.
class fault_gate {
public:
  bool is_open(time_point now) const { return now >= opens_; }

  bool has_failed() const { return pause_ > shortest; }

  void on_success() { pause_ = shortest; }

  void on_failure(time_point now) {
    if (!is_open(now))
      return;
    opens_ = now + pause_;
    pause_ = std::min(pause_ * 2, longest);
  }

private:
  static constexpr std::chrono::seconds shortest{1};
  static constexpr std::chrono::seconds longest{30};

  time_point opens_;
  std::chrono::seconds pause_ = shortest;
};

/// Tells the first fault of an outage from the rest, so that an outage is one line in the log.
class outage_watch {
public:
  bool is_new(time_point now) {
    const auto before = std::exchange(last_fault_, now);
    return !before || now - *before > std::chrono::minutes{2};
  }

private:
  std::optional<time_point> last_fault_;
};

}  // namespace dynamo
