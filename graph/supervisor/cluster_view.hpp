#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "transport/proto/cluster.pb.h"

namespace dynamo {

/// What a supervisor knows of the other hosts, and the replica counts that it has ordered from them.
class cluster_view {
public:
  /// Returns the orders to obey now, in turn: each beats all that came before it for its node, so every host ends with
  /// the same. Those of the first listing are older than this host, and are not for it.
  std::vector<pb::ScaleOrder> update(std::vector<pb::Host> others);

  const std::vector<pb::Host>& others() const { return others_; }

  /// The key of each worker node's model in this host's graph.
  void expect_models(std::map<std::string, std::string> models) { models_ = std::move(models); }

  /// Describes the ready workers of other hosts that serve something else, each case once for as long as it lasts.
  std::vector<std::string> new_mismatches();

  /// The names of all the nodes of this host's graph.
  void expect_nodes(std::set<std::string> names) { nodes_ = std::move(names); }

  /// Describes the nodes that other hosts run and this graph lacks, each once for as long as it lasts.
  std::vector<std::string> new_strangers();

  /// Adds the other hosts' replica counts.
  std::map<std::string, std::uint32_t> add_counts(std::map<std::string, std::uint32_t> local) const;

  /// Whether another host runs the node.
  bool runs(const std::string& node) const;

  /// Counts by the id of each host's main process.
  using shares = std::map<std::uint64_t, std::uint32_t>;

  /// Spreads `total` replicas over the other hosts that run the node and those in `own`. It adds where there are fewest
  /// and takes where there are most, and moves none.
  shares divide(const std::string& node, std::uint32_t total, shares own) const;

  /// Whether another host has a ready planner, and a main process that is older than `own`.
  bool has_senior_planner(const pb::Process& own) const;

  /// Replaces this host's last order for the node with one that beats all that it has seen, whatever its clock says.
  void order(const std::string& node, std::uint32_t replicas, std::uint64_t id, std::int64_t wall_clock_us,
             const shares& by_host = {});

  pb::Host record(const std::string& address, const pb::Directory& local,
                  const std::map<std::string, std::uint32_t>& counts) const;

  /// Adds the other hosts' processes, expected replicas and health. The edges stay this host's. A pool sleeps only if
  /// no other host has a ready replica of it.
  pb::Directory merge(pb::Directory local) const;

private:
  bool listed_ = false;
  std::vector<pb::Host> others_;
  std::map<std::string, pb::ScaleOrder> orders_;
  // Kept after an order has gone, since its host may come back with it.
  std::map<std::string, pb::ScaleOrder> winners_;
  std::map<std::string, std::string> models_;
  std::set<std::string> mismatches_;
  std::set<std::string> nodes_;
  std::set<std::string> strangers_;
};

}  // namespace dynamo
