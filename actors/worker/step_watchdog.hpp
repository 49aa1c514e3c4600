#pragma once

#include <chrono>

#include "actors/node.hpp"

namespace dynamo {

/// Fails a worker whose step hangs while its actor, and so its heartbeat, goes on. It counts its own ticks rather than
/// read the clock, so that a host that was suspended in a step is not taken for one that hangs.
class step_watchdog {
public:
  step_watchdog(node_context& context, std::chrono::milliseconds timeout) : context_{context}, timeout_{timeout} {}

  void on_launch();
  void on_completion() { running_ = false; }

private:
  void tick();
  void schedule_tick();

  node_context& context_;
  std::chrono::milliseconds timeout_;
  bool running_ = false;
  bool tick_due_ = false;
  int ticks_in_step_ = 0;
};

}  // namespace dynamo
