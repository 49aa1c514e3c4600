#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"
#include "transport/proto/cluster.pb.h"

namespace dynamo {

/// Keeps this host's record in etcd under a lease, and watches the records of the others. While etcd is away it goes on
/// trying and reports no change. Thread-safe, and no method waits for etcd but the destructor, briefly.
class discovery {
public:
  /// Gets every other host whose protocol we speak, after the first listing and each change, on a thread of this
  /// object's.
  using listener = std::function<void(std::vector<pb::Host>)>;

  /// Gives up the lease, so that the others see this host leave at once.
  virtual ~discovery() = default;

  /// Replaces this host's record.
  virtual void announce(const pb::Host& record) = 0;
};

}  // namespace dynamo
