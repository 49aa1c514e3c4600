#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "actors/gateway/scaler.hpp"
#include "base/types.hpp"
#include "transport/proto/cluster.pb.h"

namespace dynamo {

/// On Kubernetes, a replica whose pod does not run has no supervisor to say that it is expected, or that its pool
/// sleeps. This says both from the counts of the workloads.
class missing_pods {
public:
  /// `directory` is that of all hosts.
  void add_to(pb::Directory& directory, std::span<const pb::NodeSpec> nodes, const replica_counts& wanted,
              bool is_planned, time_point now);

private:
  std::map<std::string, time_point> asleep_until_;
};

}  // namespace dynamo
