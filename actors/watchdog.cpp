#include "actors/watchdog.hpp"

#include <utility>

namespace dynamo {
namespace {

constexpr int ticks_in_timeout = 8;

}  // namespace

void watchdog::on_launch(int steps) {
  running_ = true;
  ticks_left_ = steps * ticks_in_timeout;
  schedule_tick();
}

void watchdog::tick() {
  tick_due_ = false;
  if (!running_)
    return;
  // The first tick may come at any point of the step.
  if (ticks_left_-- > 0)
    schedule_tick();
  else
    context_.report_failure(make_error(absl::StatusCode::kDeadlineExceeded,
                                       "a step has taken more than {}ms (the node's {})", timeout_.count(), key_));
}

void watchdog::schedule_tick() {
  if (timeout_.count() > 0 && !std::exchange(tick_due_, true))
    context_.post_after(time_point::duration{timeout_} / ticks_in_timeout, [this] { tick(); });
}

}  // namespace dynamo
