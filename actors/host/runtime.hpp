#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "actors/host/credentials.hpp"
#include "actors/host/wire.hpp"
#include "base/types.hpp"
#include "base/unique_fd.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo::host {

using task = std::function<void()>;

/// In the order of `any_node`.
using envelope = std::variant<pb::ToGateway, pb::ToRouter, pb::ToWorker>;

/// An actor in this process. Thread-safe. No handle may outlive its runtime.
class mailbox {
public:
  virtual ~mailbox() = default;
  virtual void post(task work) = 0;
  virtual void post_after(time_point::duration delay, task work) = 0;

  /// The actor ends after what is in its mailbox now.
  virtual void close() = 0;
};

class replica_mailbox : public mailbox {
public:
  /// `version` is the topology that the receiver must have first. False if the actor takes another kind of envelope.
  virtual bool deliver(std::uint64_t version, envelope message) = 0;
};

/// The switchboard of another process, over one connection. Thread-safe.
class remote_board {
public:
  virtual ~remote_board() = default;
  virtual void send(std::string parcel) = 0;

  /// Sends with our own switchboard as the sender, which is how the end that was dialled gets its handle.
  virtual void introduce(std::string parcel) = 0;

  /// Posts `on_break` to our switchboard, after the last parcel, when the connection ends.
  virtual void monitor(task on_break) = 0;
};

/// CAF's actor system, behind an interface that is quick to compile.
class runtime {
public:
  using envelope_handler = std::function<void(std::uint64_t version, envelope message)>;

  /// `sender` is null unless the parcel came by `introduce`.
  using parcel_handler = std::function<void(const std::string& parcel, std::shared_ptr<remote_board> sender)>;

  /// A `link_timeout` of 0 turns heartbeats off.
  runtime(std::chrono::milliseconds link_timeout, std::optional<credentials> tls);

  ~runtime();

  /// Waits for every actor to end. It must come before the destructor.
  void await_actors();

  /// A typed actor that takes the alternative of `envelope` with the index `kind`.
  std::shared_ptr<replica_mailbox> spawn_replica(std::size_t kind, envelope_handler receive);

  /// The actor that other processes reach. Call it once, before the next three.
  std::shared_ptr<mailbox> spawn_switchboard(parcel_handler receive);

  /// With TLS if there are credentials; the first reads and writes then make its handshake. Thread-safe.
  absl::StatusOr<std::unique_ptr<wire>> make_wire(int socket, bool accepted);

  /// These two give CAF a connection, and are for the switchboard's handlers. `done` runs there too, with null if
  /// CAF's handshake fails.
  void serve(std::uint64_t link, unique_fd socket, std::unique_ptr<wire> bytes);
  void join(std::uint64_t link, unique_fd socket, std::unique_ptr<wire> bytes,
            std::function<void(std::shared_ptr<remote_board>)> done);

private:
  struct state;
  std::unique_ptr<state> state_;
};

}  // namespace dynamo::host
