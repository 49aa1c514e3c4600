#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "actors/node.hpp"

namespace dynamo {

/// For a node that is made on another thread while its actor runs already. What it posts waits until `release`, so that
/// no task meets it half made.
class held_context final : public node_context {
public:
  explicit held_context(std::shared_ptr<node_context> real) : real_{std::move(real)} {}

  void release() {
    const std::lock_guard lock{mutex_};
    holding_ = false;
    for (auto& [delay, task] : std::exchange(held_, {}))
      real_->post_after(delay, std::move(task));
  }

  /// For a node that will never run. Its tasks may own this context.
  void discard() {
    decltype(held_) dropped;
    const std::lock_guard lock{mutex_};
    discarded_ = true;
    dropped.swap(held_);
  }

  void post(std::function<void()> task) override { post_after({}, std::move(task)); }
  void post_after(time_point::duration delay, std::function<void()> task) override {
    const std::lock_guard lock{mutex_};
    if (!holding_)
      real_->post_after(delay, std::move(task));
    else if (!discarded_)
      held_.emplace_back(delay, std::move(task));
  }

  replica_id id() const override { return real_->id(); }
  time_point now() const override { return real_->now(); }
  sequence_id fresh_id() override { return real_->fresh_id(); }
  const topology& members() const override { return real_->members(); }
  void send(replica_id to, pb::ToGateway message) override { real_->send(to, std::move(message)); }
  void send(replica_id to, pb::ToRouter message) override { real_->send(to, std::move(message)); }
  void send(replica_id to, pb::ToWorker message) override { real_->send(to, std::move(message)); }
  void report_ready() override { real_->report_ready(); }
  void report_drained() override { real_->report_drained(); }
  void report_failure(const absl::Status& cause) override { real_->report_failure(cause); }

private:
  std::shared_ptr<node_context> real_;
  std::mutex mutex_;
  bool holding_ = true;
  bool discarded_ = false;
  std::vector<std::pair<time_point::duration, std::function<void()>>> held_;
};

}  // namespace dynamo
