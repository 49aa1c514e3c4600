#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "actors/host/lifeline.hpp"
#include "actors/host/runtime.hpp"
#include "actors/node.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo::host {

/// The way to one replica: its mailbox, or else the link to its process.
struct route {
  std::shared_ptr<replica_mailbox> local;
  std::shared_ptr<remote_board> remote;
  std::uint64_t link = 0;
};

/// A topology with the way to each member. All of a process's replicas share one.
struct view {
  topology members;
  absl::flat_hash_map<replica_id, route> routes;
};

/// What lies between an actor's mailbox and its node.
class shell final : public node_context, public std::enable_shared_from_this<shell> {
public:
  shell(replica_id id, std::function<void(pb::ToSupervisor)> events, std::shared_ptr<lifeline> line)
      : id_{id}, events_{std::move(events)}, line_{std::move(line)} {}

  /// One of these two follows the making of the node: `bind` starts its actor, and `discard` is for one that failed.
  void bind(any_node logic, runtime& actors);
  void discard();

  /// Null once it has retired.
  std::shared_ptr<replica_mailbox> actor() const;

  void show(std::shared_ptr<const view> next);

  /// After what is in the mailbox now: ends the actor, calls `done`, and destroys the node on a thread of its own.
  void retire(task done);

  replica_id id() const override { return id_; }
  time_point now() const override { return std::chrono::steady_clock::now(); }
  sequence_id fresh_id() override { return random_id(); }
  const topology& members() const override { return members_; }

  void send(replica_id to, pb::ToGateway message) override { dispatch(to, std::move(message)); }
  void send(replica_id to, pb::ToRouter message) override { dispatch(to, std::move(message)); }
  void send(replica_id to, pb::ToWorker message) override { dispatch(to, std::move(message)); }

  void post(task work) override { post_after({}, std::move(work)); }
  void post_after(time_point::duration delay, task work) override;

  void report_ready() override;
  void report_drained() override;
  void report_failure(const absl::Status& cause) override;

private:
  void dispatch(replica_id to, envelope message);
  void receive(std::uint64_t version, envelope message);
  void enqueue(time_point::duration delay, task work);
  void report(pb::ToSupervisor event);

  /// Calls into the node, unless it has thrown or retired.
  template <class Call>
  void guarded(const Call& call);

  const replica_id id_;
  const std::function<void(pb::ToSupervisor)> events_;
  const std::shared_ptr<lifeline> line_;

  mutable std::mutex mutex_;
  std::shared_ptr<replica_mailbox> actor_;
  bool being_made_ = true;
  std::vector<std::pair<time_point::duration, task>> early_tasks_;  // Posted while the node was being made.

  // The rest belongs to the actor.
  any_node logic_;
  bool halted_ = false;
  topology members_;
  std::shared_ptr<const view> view_;
  std::vector<std::pair<std::uint64_t, envelope>> held_;  // From senders whose topology is ahead of ours.
};

}  // namespace dynamo::host
