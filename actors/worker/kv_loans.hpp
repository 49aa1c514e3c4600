/// Pulling a cached prefix from another worker. The lender keeps no state and holds no block for it, so a borrower that
/// dies or freezes costs it nothing. Instead the borrower asks afterwards which blocks stayed as they were.
#pragma once

#include <map>
#include <memory>

#include "actors/worker/worker_parts.hpp"
#include "engine/kv/tiers/fault_gate.hpp"
#include "engine/kv/tiers/tiered_cache.hpp"

namespace dynamo {

class kv_lender {
public:
  kv_lender(worker_parts& parts, tiered_cache& cache) : parts_{parts}, cache_{cache} {}

  void on_ask(replica_id from, const pb::KvLoan& ask);
  void on_check(replica_id from, const pb::KvLoan& loan);

private:
  pb::KvLoan locate(std::uint64_t id, const block_chain& hashes) const;
  void lend(replica_id to, pb::KvLoan loan);

  worker_parts& parts_;
  tiered_cache& cache_;
};

class kv_borrower {
public:
  explicit kv_borrower(worker_parts& parts) : parts_{parts} {}

  bool busy() const { return !loans_.empty(); }

  /// Reads into used blocks of the device. Null for a worker that has left, or has failed lately.
  block_medium* medium_of(replica_id peer);

  void on_topology();
  void on_lent(const pb::KvLoan& lent);
  void on_checked(const pb::KvLoan& checked);

  /// Gives up on lenders that are slow.
  void tick();

private:
  class lender final : public block_medium {
  public:
    lender(kv_borrower& owner, replica_id peer) : owner_{owner}, peer_{peer} {}

    void read(batch blocks, completion done) override { owner_.ask(peer_, blocks, std::move(done)); }
    void write(batch /*blocks*/, completion done) override {
      done({.status = absl::PermissionDeniedError("only a worker itself writes to its memory")});
    }

    fault_gate gate;
    outage_watch outage;

  private:
    kv_borrower& owner_;
    replica_id peer_;
  };

  struct loan {
    replica_id peer = 0;
    std::vector<block_id> targets;
    block_medium::completion done;
    time_point due;
    bool reading = false;  // Then it cannot end before the read does.
  };

  void ask(replica_id peer, const block_medium::batch& blocks, block_medium::completion done);
  void on_read(const pb::KvLoan& lent, const absl::Status& status);
  void finish(std::uint64_t id, int blocks);
  void fail(std::uint64_t id, const absl::Status& cause);

  worker_parts& parts_;
  std::map<replica_id, lender> lenders_;
  std::map<std::uint64_t, loan> loans_;
  std::uint64_t last_id_ = 0;
};

}  // namespace dynamo
