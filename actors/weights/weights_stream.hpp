/// The two ends of a stream of packed weights.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>
#include <string>

#include "actors/node.hpp"
#include "base/snapshot.hpp"
#include "base/task_thread.hpp"
#include "transport/bulk.hpp"

namespace dynamo {

/// Lets workers that start read this one's weights. It has a thread from the first ask on, and a transport only while
/// somebody reads. Called on the actor.
class weights_source {
public:
  /// Others are told to wait. Each reader becomes a source, so the weights spread as a tree.
  static constexpr std::size_t max_readers = 2;

  weights_source(node_context& context, snapshot image, std::string key, std::string host);

  void on_ask(replica_id from, const std::string& key);
  void on_done(replica_id from);
  void on_topology();

private:
  absl::StatusOr<pb::MemoryHandle> add_reader(replica_id reader);
  void answer(replica_id to, const absl::StatusOr<pb::MemoryHandle>& memory);

  node_context& context_;
  const snapshot image_;
  const std::string key_;
  const std::string host_;
  std::set<replica_id> readers_;
  std::unique_ptr<bulk_transport> transport_;  // Belongs to the thread.
  std::optional<task_thread> thread_;
};

/// One try at reading a peer's weights. `fetch` blocks, and the other calls bring it news from any thread.
class weights_reader {
public:
  /// `timeout` is for the offer, and for each piece.
  weights_reader(replica_id peer, std::string host, std::chrono::milliseconds timeout);

  replica_id peer() const { return peer_; }

  /// Waits for the peer's offer, fills `draft` and verifies it.
  absl::Status fetch(snapshot_draft& draft, const std::stop_token& stop);

  /// Whether the peer has refused only for now. An error's code cannot tell, since this host may lack memory too.
  bool found_busy();

  void on_offer(const pb::WeightsOffer& offer);
  void fail(const absl::Status& cause);

private:
  absl::Status read(const pb::MemoryHandle& memory, std::span<std::byte> payload, const std::stop_token& stop);

  template <class Condition>
  absl::Status await(const std::stop_token& stop, Condition reached);

  const replica_id peer_;
  const std::string host_;
  const std::chrono::milliseconds timeout_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::optional<pb::WeightsOffer> offer_;
  std::size_t landed_pieces_ = 0;
  absl::Status failure_;
};

}  // namespace dynamo
