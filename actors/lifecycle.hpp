#pragma once

#include <set>

#include "actors/node.hpp"

namespace dynamo {

/// Tells the supervisor when a router, stage or worker may be given work, and when it may be ended. Gateways decide the
/// second, since they alone know of every sequence that is on its way.
class lifecycle {
public:
  explicit lifecycle(node_context& context) : context_{context} {}

  bool draining() const;

  /// With `prepared`, the replica is ready as soon as it has its links.
  void on_topology(bool prepared = true);
  void on_cleared(replica_id gateway);

private:
  void report_if_drained();

  node_context& context_;
  std::set<replica_id> cleared_by_;
  bool reported_ready_ = false;
  bool reported_drained_ = false;
};

}  // namespace dynamo
