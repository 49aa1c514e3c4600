#include "graph/supervisor/heartbeat.hpp"

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

/// Ticks on time until the verdict is `frozen`, and returns how long that took from the first ping.
time_point::duration silence_until_frozen(heartbeat& pulse) {
  const auto start = pulse.due();
  for (auto now = start;; now = pulse.due())
    if (pulse.tick(now) == heartbeat::verdict::frozen)
      return now - start;
}

}  // namespace

TEST_CASE("a process is frozen once a ping has gone unanswered for the timeout, and has longer to start") {
  for (const auto& [timeout, period] : {std::pair{800ms, 100ms}, {3000ms, 250ms}}) {
    heartbeat starting{timeout, {}};
    CHECK(silence_until_frozen(starting) == timeout + heartbeat::start_allowance);

    heartbeat pulse{timeout, {}};
    CHECK(pulse.tick({}) == heartbeat::verdict::ping);
    CHECK(pulse.tick(time_point{period - 1ms}) == heartbeat::verdict::wait);
    CHECK(pulse.due() == time_point{period});
    pulse.on_answer();
    CHECK(silence_until_frozen(pulse) == timeout);
  }
}

TEST_CASE("time in which the supervisor did not run is not held against a process") {
  heartbeat pulse{800ms, {}};
  pulse.on_answer();
  CHECK(pulse.tick(time_point{1h}) == heartbeat::verdict::ping);
  CHECK(pulse.tick(time_point{1h}) == heartbeat::verdict::wait);
  CHECK(silence_until_frozen(pulse) == 700ms);
}

}  // namespace dynamo::test
