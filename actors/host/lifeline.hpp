#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "base/types.hpp"

namespace dynamo::host {

/// What a host shares with replicas that may outlive it. Thread-safe.
class lifeline {
public:
  struct census {
    int actors = 0;  ///< Those that may still run a handler.
    int nodes = 0;   ///< Those that have not been destroyed.
  };

  /// Calls into the host's owner, unless the line has been cut.
  void call(const std::function<void()>& callback);

  /// Waits for the calls in progress, and allows no more.
  void cut(time_point deadline);

  void count(census change);

  /// Returns those that are left at the deadline.
  census await_replicas(time_point deadline);

private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool cut_ = false;
  int calls_ = 0;
  census alive_;
};

}  // namespace dynamo::host
