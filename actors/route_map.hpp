#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <string>
#include <vector>

#include "actors/topology.hpp"

namespace dynamo {

/// Which replicas a path may use.
enum class standing : std::uint8_t {
  ready,
  usable,  ///< Ready or draining.
  coming,  ///< Ready, starting or expected.
  asleep,  ///< Any of those, or of a pool that a planner will wake.
};

/// Replicas of one node that are alike: they have the same model, KV format and pool size.
struct replica_group {
  const pb::Replica* sample = nullptr;
  std::vector<const pb::Replica*> usable;
  bool is_expected = false;  ///< They are no members yet, so their KV format is unknown.
  bool sleeps = false;       ///< It stands for a `sleeping_pool`, and has no replicas.
  bool has_ready = false;
  bool has_starting = false;
};

/// One way from a router through the workers.
struct worker_route {
  const replica_group* prefill = nullptr;  ///< Null if the decode worker computes the prompt itself.
  const replica_group* decode = nullptr;
  std::int64_t max_prompt_tokens = 0;  ///< What the smaller KV pool holds.
  std::int64_t max_total_tokens = 0;   ///< What the decode worker's holds.
};

/// The ways that requests can take through a topology. Its work grows with the number of groups, not of replicas.
class route_map {
public:
  explicit route_map(topology members = {});

  const topology& members() const { return members_; }
  const std::deque<replica_group>& groups() const { return groups_; }

  /// The keys of the models that some worker serves or is expected to.
  std::set<std::string> models() const;

  /// Whether edges lead from `from` to a decode worker of the model.
  bool has_path(const pb::Replica& from, const std::string& model, standing least) const;

  /// The stages or routers after `from` on such a path: those of the best standing there is, and none if none is
  /// usable.
  std::vector<const pb::Replica*> next_hops(const pb::Replica& from, const std::string& model) const;

  /// Those that are usable.
  std::vector<worker_route> routes_from(const pb::Replica& router, const std::string& model) const;

  /// Whether one of the model's worker nodes has no usable replica and one on its way, whose pool may be the largest.
  bool awaits_node(const std::string& model) const;

  /// Whether one of the model's worker nodes is a `sleeping_pool`.
  bool has_sleeping_pool(const std::string& model) const;

  /// Why a request for the model has no ready path.
  absl::Status no_path(const std::string& model) const;

private:
  bool follows(const pb::Replica& from, const replica_group& to, const std::string& model, standing least) const;
  /// It follows, and has a path itself.
  bool is_next(const pb::Replica& from, const replica_group& to, const std::string& model, standing least) const;

  topology members_;
  std::deque<replica_group> groups_;
};

}  // namespace dynamo
