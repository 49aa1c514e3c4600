#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "transport/proto/cluster.pb.h"

namespace dynamo {

/// What a supervisor knows of the other hosts, and the replica counts that it has ordered from them.
class cluster_view {
public:
  /// Returns the orders to obey now. Those of the first listing are older than this host, and are not for it.
  std::vector<pb::ScaleOrder> update(std::vector<pb::Host> others);

  /// Whether another host runs the node.
  bool runs(const std::string& node) const;

  /// Replaces this host's last order for the node.
  void order(const std::string& node, std::uint32_t replicas, std::uint64_t id);

  pb::Host record(const std::string& address, const pb::Directory& local,
                  const std::map<std::string, std::uint32_t>& counts) const;

  /// Adds the other hosts' processes, expected replicas and health. The edges stay this host's.
  pb::Directory merge(pb::Directory local) const;

private:
  bool listed_ = false;
  std::vector<pb::Host> others_;
  std::map<std::string, pb::ScaleOrder> orders_;
  // Kept after an order has gone, since its host may come back with it.
  std::set<std::uint64_t> seen_;
  std::deque<std::uint64_t> seen_by_age_;
};

}  // namespace dynamo
