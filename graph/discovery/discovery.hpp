#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/status.hpp"
#include "graph/discovery/network.hpp"
#include "transport/proto/cluster.pb.h"

namespace dynamo {

/// Keeps this host's record in etcd or Kubernetes under a lease, and watches the records of the others. While that
/// store is away it goes on trying and reports no change. Thread-safe, and no method waits for it but the destructor,
/// briefly.
class discovery {
public:
  /// Gets every other host whose protocol we speak, after the first listing and each change, on a thread of this
  /// object's.
  using listener = std::function<void(std::vector<pb::Host>)>;

  /// Gives up the lease, so that the others see this host leave at once.
  virtual ~discovery() = default;

  /// Replaces this host's record. Of several in quick succession, the others may see only the last.
  virtual void announce(const pb::Host& record) = 0;

  /// Whether the lease is sure to hold, so that no other host can have seen this one leave.
  virtual bool is_listed() const = 0;

  /// What the store says of where this host is. It is known before the listener's first call.
  virtual host_labels labels() const { return {}; }
};

/// Fails only for bad options. `on_change` may run before this returns, and does not once the result is destroyed.
absl::StatusOr<std::unique_ptr<discovery>> join_cluster(const cluster_options& options, discovery::listener on_change);

}  // namespace dynamo
