#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "actors/gateway/dispatcher.hpp"
#include "actors/gateway/sequence_tracker.hpp"
#include "actors/node.hpp"

namespace dynamo {

/// The gateway actor. It admits sequences from any thread, and keeps a view of the graph that any thread may read.
class gateway_node final : public node<pb::ToGateway>, public dispatcher {
public:
  gateway_node(std::shared_ptr<node_context> context, std::size_t max_sequences);

  void on_topology() override;
  void receive(pb::ToGateway& message) override;

  absl::Status submit(std::vector<submission> choices) override;
  void cancel(sequence_id id) override;
  void set_paused(sequence_id id, bool paused) override;
  pb::Topology topology() const override;

  /// Takes new limits. Thread-safe.
  void configure(const pb::GatewaySettings& settings);

  /// Why a request for the model would not be served at once.
  absl::Status can_serve(const std::string& model) const override;

  /// Waits until `condition` holds of this gateway's topology. Not for the actor's thread.
  void await(const std::function<bool(const dynamo::topology&)>& condition) const;

  /// Waits until this gateway has seen the topology of that version.
  void await_topology(std::uint64_t version) const;

  /// Closes admission, waits at most `timeout` for the running sequences, and fails the rest. Not for the actor's
  /// thread.
  void drain(std::chrono::milliseconds timeout);

private:
  void free_place(sequence_id id);

  std::shared_ptr<node_context> context_;
  std::size_t max_sequences_;
  sequence_tracker tracker_;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  absl::flat_hash_set<sequence_id> in_flight_;
  bool draining_ = false;
  bool drained_ = false;
  bool has_path_ = false;
  std::int64_t max_prompt_tokens_ = 0;  // Of the route with the largest pools.
  pb::Topology members_;
  absl::flat_hash_map<replica_id, pb::Load> loads_;
};

}  // namespace dynamo
