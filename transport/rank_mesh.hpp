#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/communicator.hpp"
#include "base/status.hpp"

namespace dynamo {

/// Messages between the members of a fixed group, over UCX. Those from one member to another arrive in order. Once a
/// member is lost, every call fails. One thread at a time receives, and any may send.
class rank_mesh {
public:
  static constexpr int anyone = -1;

  struct message {
    int from = 0;
    std::string bytes;
  };

  /// `host` is as for `make_bulk_transport`. With `may_spin`, a receiver polls for a moment before it sleeps.
  static absl::StatusOr<std::unique_ptr<rank_mesh>> open(int member, int members, const std::string& host,
                                                         bool may_spin);

  virtual ~rank_mesh() = default;

  virtual const std::string& address() const = 0;

  /// Every member's address, before the first message.
  virtual void meet(std::vector<std::string> addresses) = 0;

  /// Does not wait. A failure shows in `receive`.
  virtual void send(int to, std::shared_ptr<const std::string> bytes) = 0;

  virtual absl::StatusOr<message> receive(int from) = 0;
  virtual void abort() = 0;

  /// The transport and device to a member that has been sent to, as "tcp/eth0".
  virtual std::string lane(int member) = 0;
};

/// Collectives on host memory. Sums are taken in the order of the members, so they do not depend on sizes or timing.
std::unique_ptr<communicator> make_mesh_communicator(std::unique_ptr<rank_mesh> mesh, int member, int members);

}  // namespace dynamo
