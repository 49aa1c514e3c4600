#include "actors/host/lifeline.hpp"

#include <absl/cleanup/cleanup.h>

namespace dynamo::host {

void lifeline::call(const std::function<void()>& callback) {
  {
    const std::lock_guard lock{mutex_};
    if (cut_)
      return;
    ++calls_;
  }
  const absl::Cleanup done = [this] {
    const std::lock_guard lock{mutex_};
    --calls_;
    changed_.notify_all();
  };
  callback();
}

void lifeline::cut(time_point deadline) {
  std::unique_lock lock{mutex_};
  cut_ = true;
  changed_.wait_until(lock, deadline, [this] { return calls_ == 0; });
}

void lifeline::count(census change) {
  const std::lock_guard lock{mutex_};
  alive_.actors += change.actors;
  alive_.nodes += change.nodes;
  changed_.notify_all();
}

lifeline::census lifeline::await_replicas(time_point deadline) {
  std::unique_lock lock{mutex_};
  changed_.wait_until(lock, deadline, [this] { return alive_.actors == 0 && alive_.nodes == 0; });
  return alive_;
}

}  // namespace dynamo::host
