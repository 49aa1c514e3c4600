#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "actors/worker/worker_parts.hpp"

namespace dynamo {

/// The decode end of KV transfers. It reserves the blocks that its cache lacks, reads each chunk as it is announced,
/// and trusts what it read only when the prefill worker confirms that the lease held. If anything goes wrong, the
/// prompt is computed here instead.
class kv_importer {
public:
  explicit kv_importer(worker_parts& parts) : parts_{parts} {}

  bool busy() const { return !imports_.empty(); }

  void on_topology();

  void on_offer(replica_id from, const pb::Job& job);
  void on_blocks(const pb::KvBlocks& chunk);
  void on_closed(const pb::KvClosed& closed);
  void on_renew(const pb::KvRenew& renewal);

  /// Ends the transfer, if there is one. The caller removes the sequence.
  void cancel(sequence_id id);

  /// Tells the peer that no more of the sequence will be read.
  void send_done(replica_id peer, sequence_id id);

  /// Asks for the KV of the sequences that the scheduler has given blocks since the last call.
  void request_reserved();

  /// Renews the peers' leases, and gives up on peers that are silent.
  void tick();

private:
  struct transfer {
    replica_id peer = 0;
    time_point expires;
    std::optional<int> next_block;  // The first not yet announced; known once the blocks are reserved.
    int blocks_read = 0;
    int reads_in_flight = 0;
    std::optional<pb::Prefill> record;  // From the last announcement.
    time_point last_announced;
  };

  void read(sequence_id id, transfer& open, const pb::KvBlocks& chunk, std::span<const block_id> targets);
  void on_read(sequence_id id, const absl::Status& status);
  void confirm_if_complete(sequence_id id, const transfer& open);
  bool may_be_awaited_by(replica_id peer) const;
  void compute_here(sequence_id id, std::string_view reason);

  worker_parts& parts_;
  std::map<sequence_id, transfer> imports_;
};

}  // namespace dynamo
