#pragma once

#include <chrono>
#include <string_view>

#include "actors/node.hpp"

namespace dynamo {

/// Fails a replica whose work hangs on another thread while its actor, and so its heartbeat, goes on. It counts its own
/// ticks rather than read the clock, so that a host that was suspended in a step is not taken for one that hangs.
class watchdog {
public:
  /// `key` names the timeout in the graph file.
  watchdog(node_context& context, std::chrono::milliseconds timeout, std::string_view key)
      : context_{context}, timeout_{timeout}, key_{key} {}

  /// Work that cannot be divided gets the timeout once for each usual step that it amounts to.
  void on_launch(int steps = 1);
  void on_completion() { running_ = false; }

private:
  void tick();
  void schedule_tick();

  node_context& context_;
  std::chrono::milliseconds timeout_;
  std::string_view key_;
  bool running_ = false;
  bool tick_due_ = false;
  int ticks_left_ = 0;
};

}  // namespace dynamo
