#pragma once

#include <functional>
#include <memory>
#include <variant>

#include "actors/topology.hpp"
#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

/// All that a replica's logic can do to the world. A CAF actor provides it in a running graph, and a test or a
/// simulator can provide it on a virtual clock.
class node_context {
public:
  virtual ~node_context() = default;

  virtual replica_id id() const = 0;
  virtual time_point now() const = 0;
  virtual sequence_id fresh_id() = 0;

  /// The live replicas, this one included.
  virtual const topology& members() const = 0;

  /// Messages from one replica to another arrive in order, and none is lost unless each sees the other leave. One to a
  /// replica that is no member is dropped.
  virtual void send(replica_id to, pb::ToGateway message) = 0;
  virtual void send(replica_id to, pb::ToRouter message) = 0;
  virtual void send(replica_id to, pb::ToWorker message) = 0;

  /// Runs `task` in turn with the replica's messages, or never if the replica has stopped. The one method here that
  /// other threads may call.
  virtual void post(std::function<void()> task) = 0;
  virtual void post_after(time_point::duration delay, std::function<void()> task) = 0;

  /// These three tell the supervisor.
  virtual void report_ready() = 0;
  virtual void report_drained() = 0;
  virtual void report_failure(const absl::Status& cause) = 0;
};

/// A replica's logic. It is never called from two threads at once. What it sends must not depend on the order of a hash
/// map, so that a seed repeats a simulated run.
template <class Message>
class node {
public:
  virtual ~node() = default;

  /// `members()` has changed. This is the first call, and the only news of a peer's death.
  virtual void on_topology() = 0;

  virtual void receive(Message& message) = 0;
};

using any_node = std::variant<std::shared_ptr<node<pb::ToGateway>>, std::shared_ptr<node<pb::ToRouter>>,
                              std::shared_ptr<node<pb::ToWorker>>>;

/// Sends one case of an envelope's body: `tell<pb::ToWorker>(context, to, [&](auto& m) { m.set_cancel(id); })`.
template <class Message, class Fill>
void tell(node_context& context, replica_id to, Fill fill) {
  Message message;
  fill(message);
  context.send(to, std::move(message));
}

/// Tells the gateway that owns a sequence that it cannot go on.
void fail_job(node_context& context, replica_id gateway, sequence_id id, const absl::Status& cause);

/// Hands a job or a cancellation to the first live replica on its path. A job that cannot go on goes back.
void pass_along(node_context& context, pb::ToRouter message);

}  // namespace dynamo
