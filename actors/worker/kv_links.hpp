#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <span>

#include "actors/node.hpp"
#include "engine/kv/block_pool.hpp"
#include "engine/kv/rank_transports.hpp"
#include "engine/kv/tiers/tier_parts.hpp"

namespace dynamo {

/// Which workers may read this one's KV, and whose it may read. A greeting carries the format and the way to the
/// memory.
class kv_links {
public:
  /// Reads that make no progress for `stall_limit` are aborted.
  kv_links(node_context& context, const home_thread& home, rank_transports& transport, block_pool& pool,
           const executor_info& device, std::chrono::milliseconds stall_limit);

  const pb::KvFormat& format() const { return hello_.format(); }
  std::size_t block_bytes() const { return map_.block_bytes(); }
  bool busy() const;

  /// A prefill worker greets new decode workers. Those that have left are forgotten.
  void on_topology();

  /// Lets the peer read, unless it has been greeted already.
  void greet(replica_id peer);
  void on_hello(replica_id from, const pb::KvHello& hello);
  void on_hello_reply(replica_id from, const pb::Error& reply);

  /// Empty while a greeting is unanswered. An error if every peer has refused.
  std::optional<absl::Status> handshake() const;

  bool can_read(replica_id peer) const { return sources_.contains(peer); }

  /// Copies from places of a peer that it can read to used blocks of the device. `done` runs on the actor.
  void read(replica_id peer, const google::protobuf::RepeatedField<block_id>& places, std::span<const block_id> targets,
            std::function<void(const absl::Status&)> done);
  void abort_reads(replica_id peer) { transport_.abort_reads(peer); }

  void tick();

private:
  struct source {
    block_map map;
    int reads_in_flight = 0;  // Those of cancelled transfers too: they hold their blocks until they end.
    time_point reads_due;     // When the next of them must have ended.
  };

  /// Our layers, in a pool of the peer's size and spread.
  kv_layout layout_at(const pb::Replica& peer) const;

  node_context& context_;
  const home_thread& home_;
  rank_transports& transport_;
  block_pool& pool_;
  kv_layout layout_;
  block_map map_;
  pb::KvHello hello_;
  std::chrono::milliseconds stall_limit_;
  std::map<replica_id, std::optional<absl::Status>> greeted_;
  std::map<replica_id, source> sources_;
};

}  // namespace dynamo
