#pragma once

#include <absl/container/flat_hash_map.h>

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

  void submit(pb::Sequence sequence, observer on_update) override;
  void cancel(sequence_id id) override;
  void set_paused(sequence_id id, bool paused) override;
  bool can_serve() const override;
  pb::Topology topology() const override;

  /// Waits until this gateway has seen the topology of that version.
  void await_topology(std::uint64_t version) const;

  /// Closes admission, waits at most `timeout` for the running sequences, and fails the rest. Not for the actor's
  /// thread.
  void drain(std::chrono::milliseconds timeout);

private:
  void count_departure();

  std::shared_ptr<node_context> context_;
  std::size_t max_sequences_;
  sequence_tracker tracker_;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::size_t in_flight_ = 0;
  bool draining_ = false;
  bool drained_ = false;
  bool has_path_ = false;
  pb::Topology members_;
  absl::flat_hash_map<replica_id, pb::Load> loads_;
};

}  // namespace dynamo
