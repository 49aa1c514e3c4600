#pragma once

#include <functional>
#include <memory>

#include "actors/node.hpp"
#include "base/status.hpp"
#include "transport/proto/cluster.pb.h"
#include "transport/proto/control.pb.h"

namespace dynamo {

/// Runs this process's replicas as typed CAF actors, and links them to those of other processes. Thread-safe.
class actor_host {
public:
  /// Gets `ready`, `drained` and `failed`, on the thread that reports them, and nothing after the host is destroyed.
  using event_sink = std::function<void(pb::ToSupervisor)>;
  using node_factory = std::function<absl::StatusOr<any_node>(std::shared_ptr<node_context>)>;
  using starter = std::function<absl::Status(const node_factory&)>;

  /// Fails if the certificates cannot be used.
  static absl::StatusOr<std::unique_ptr<actor_host>> create(const pb::Network& network);

  /// Stops every replica and tells the peers. After a few seconds it abandons whatever hangs.
  ~actor_host();

  /// Opens the port, unless it is open. A graph in one process needs none.
  absl::Status listen();

  /// Its id, protocol, address and birth, with no replicas. The port is 0 before `listen`.
  pb::Process describe() const;

  /// Calls `make`, which may take long, and starts the actor. It gets its first topology once `update` has listed it.
  absl::Status start(replica_id id, const node_factory& make, event_sink events);

  /// The same, to be called once on a thread that may outlive this host. It then fails, and drops the node.
  starter start_later(replica_id id, event_sink events);

  /// Never blocks. The replicas here that its own entry lists are members, and one that it no longer lists is stopped.
  void update(const pb::Directory& directory);

  /// Never blocks. The replica serves what is in its mailbox and leaves, and its node is destroyed on another thread.
  void stop(replica_id id);

  /// Runs `answer` once this host's actors have each served their mailbox.
  void probe(std::function<void()> answer);

private:
  struct state;
  explicit actor_host(std::unique_ptr<state> parts);

  std::unique_ptr<state> state_;
};

}  // namespace dynamo
