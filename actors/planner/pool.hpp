#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "actors/topology.hpp"
#include "engine/timing/work.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

enum class pool_kind : std::uint8_t { encode, prefill, decode };

/// An encode, prefill or decode node, as the graph declares it.
struct pool_spec {
  std::string node;
  std::string model;
  pool_kind kind = pool_kind::decode;
  bool takes_prompts = true;  ///< False for a decode pool that only receives their KV.
  std::uint32_t gpus = 1;     ///< For each replica.
  std::uint32_t min_replicas = 1;
  std::uint32_t max_replicas = std::numeric_limits<std::uint32_t>::max();
  double max_batch = 256;
  double chunk_tokens = 512;  ///< The most prompt tokens in a step.

  /// The key under which gateways report its work.
  std::string traffic() const;
};

std::vector<pool_spec> pools_of(const pb::GraphSpec& graph);

/// What has been seen of a pool's replicas. What they have measured outlasts them.
class pool_watch {
public:
  /// Assumed until a replica has been seen to start.
  static constexpr double guessed_start_seconds = 30;

  explicit pool_watch(pool_spec spec) : spec_{std::move(spec)} {}

  void on_topology(const topology& members, time_point now);
  /// Ignores the workers of other pools.
  void on_status(replica_id worker, const pb::WorkerStatus& status);
  /// Once a second, moves the costs toward those that the workers report.
  void settle();

  const pool_spec& spec() const { return spec_; }
  std::uint32_t ready() const { return ready_; }
  std::uint32_t starting() const { return static_cast<std::uint32_t>(launched_.size()); }
  std::uint32_t draining() const { return static_cast<std::uint32_t>(workers_.size()) - ready_; }
  double start_seconds() const;

  /// Empty until a worker has run a step.
  const std::optional<step_costs>& costs() const { return costs_; }
  /// How many streams of this length one replica has room for.
  double room_for(double stream_tokens) const;
  /// Of the ready replicas, those that have a prompt to compute just now.
  double share_with_prompts() const;
  /// Over all replicas.
  step_work on_hand() const;

private:
  struct report {
    step_work on_hand;
    std::optional<step_costs> costs;
    bool has_prompts = false;
  };

  pool_spec spec_;
  std::map<replica_id, report> workers_;                      // Ready or draining.
  std::map<replica_id, std::optional<time_point>> launched_;  // With no time if that was before the first topology.
  bool has_seen_topology_ = false;
  std::uint32_t ready_ = 0;
  std::deque<double> starts_;
  double kv_tokens_ = std::numeric_limits<double>::infinity();
  std::optional<step_costs> costs_;
  bool knows_prompts_ = false;
  double samples_ = 0;
};

}  // namespace dynamo
