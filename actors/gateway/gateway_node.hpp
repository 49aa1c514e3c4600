#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <stop_token>

#include "actors/gateway/dispatcher.hpp"
#include "actors/gateway/sequence_tracker.hpp"
#include "actors/node.hpp"

namespace dynamo {

/// The gateway actor. It admits sequences from any thread, and keeps a view of the graph that any thread may read.
class gateway_node final : public node<pb::ToGateway>, public dispatcher {
public:
  static constexpr std::size_t max_idle_sequences = 64;

  gateway_node(std::shared_ptr<node_context> context, const pb::GatewaySettings& settings);
  ~gateway_node() override;

  void on_topology() override;
  void receive(pb::ToGateway& message) override;

  absl::Status submit(std::vector<submission> choices) override;
  void cancel(sequence_id id) override;
  void set_paused(sequence_id id, bool paused) override;
  absl::Status can_serve(const std::string& model) const override;
  void at_media_desk(std::function<void(media_desk&)> task) override;
  pb::Topology topology() const override;
  gateway_capacity capacity() const override;
  pb::KvFormat kv_format(const std::string& model) const override;
  std::vector<planner_note> decisions() const override;

  /// Takes new limits. Thread-safe.
  void configure(const pb::GatewaySettings& settings);

  /// Waits until `condition` holds of this gateway's topology. False if the deadline or a stop comes first. Not for the
  /// actor's thread.
  bool await(const std::function<bool(const dynamo::topology&)>& condition, time_point deadline,
             const std::stop_token& stop) const;

  /// Closes admission, waits at most `timeout` for the running sequences, and fails the rest. Not for the actor's
  /// thread.
  void drain(std::chrono::milliseconds timeout);

private:
  void note_load(replica_id from, const pb::Load& load);
  void note_decision(std::string text);
  void free_place(sequence_id id);
  std::vector<const pb::Replica*> uncleared() const;
  void count_media_jobs();
  void watch_draining();
  void clear_draining();

  // These belong to the actor.
  std::shared_ptr<node_context> context_;
  sequence_tracker tracker_;
  std::unique_ptr<media_desk> media_;
  std::set<replica_id> cleared_;
  bool clearing_due_ = false;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::size_t max_sequences_;
  std::size_t replicas_ = 1;
  std::vector<planner_note> decisions_;
  absl::flat_hash_set<sequence_id> in_flight_;
  absl::flat_hash_set<sequence_id> idle_in_flight_;
  std::size_t media_jobs_ = 0;
  std::size_t waiting_media_jobs_ = 0;
  bool draining_ = false;
  bool drained_ = false;
  std::shared_ptr<const service_view> view_ = std::make_shared<const service_view>();
  absl::flat_hash_map<replica_id, pb::Load> loads_;
};

}  // namespace dynamo
