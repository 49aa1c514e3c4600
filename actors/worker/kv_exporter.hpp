#pragma once

#include <map>

#include "actors/worker/worker_parts.hpp"

namespace dynamo {

/// The sending end of KV transfers: a prefill worker, or a decode worker that drains.
/// It computes a prompt only once the decode worker has room for it, so every block
/// that it holds can be read at once and two full pools cannot wait for each other. Blocks are leased: if the decode
/// worker falls silent they are freed, and it learns that what it read does not count.
class kv_exporter {
public:
  explicit kv_exporter(worker_parts& parts) : parts_{parts} {}

  bool busy() const { return !exports_.empty(); }

  /// Drops what was meant for workers that have left.
  void on_topology();

  void offer(pb::Job& job);
  void on_want(const pb::KvWant& want);
  void on_done(replica_id from, sequence_id id);
  void on_renew(const pb::KvRenew& renewal);
  void cancel(sequence_id id);

  /// Leaves the prompt to the decode worker, which so ends the sequence even if the gateway has not heard from here.
  void abandon(sequence_id id);

  /// Tells the decode workers of the blocks that have been finished since the last call.
  void announce_blocks();

  /// Renews the peers' leases, and ends those of ours that have lapsed.
  void tick();

private:
  struct transfer {
    replica_id peer = 0;
    pb::Sequence sequence;  // Until the scheduler has it.
    peer_hint hint;
    time_point offered;
    time_point expires;
    bool acknowledged = false;  // The peer is known to have had the offer.
    bool all_announced = false;
  };

  void close(sequence_id id, pb::KvClosed::Outcome outcome);

  worker_parts& parts_;
  std::map<sequence_id, transfer> exports_;
  /// Those that are wanted and not yet all announced, with the first block that is not.
  std::map<sequence_id, int> computing_;
};

}  // namespace dynamo
