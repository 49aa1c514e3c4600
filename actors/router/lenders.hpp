#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "actors/route_map.hpp"
#include "actors/router/worker_table.hpp"

namespace dynamo {

/// The worker that others would pull a prompt's prefix from.
struct lender {
  /// A shorter pull is not worth its round trips.
  static constexpr std::uint32_t least_blocks = 4;

  replica_id id = 0;  ///< 0 if there is none.
  holding held;

  /// How many blocks a worker that has `own` would pull.
  std::uint32_t adds_to(const holding& own) const {
    return held.blocks() >= own.blocks() + least_blocks ? held.blocks() - own.blocks() : 0;
  }
};

/// Knows which workers can exchange blocks: those of one model and KV format, whatever their roles and edges.
class lenders {
public:
  /// `map` must last until the next call.
  void on_topology(const route_map& map, const worker_table& workers);

  /// Of the workers akin to `borrower`, the one with the longest prefix, unless one with nearer tiers has almost as
  /// much. Of equals, the one that was asked longest ago.
  lender find(const pb::Replica& borrower, const pb::Job& job, std::span<const holding> holdings) const;

  void note_loan(worker_slot slot) { last_loans_[slot] = ++loans_; }

private:
  struct family {
    const pb::Replica* sample = nullptr;
    std::vector<worker_slot> slots;
    bool pulls = false;  // Some of them do.
  };

  std::vector<family> families_;
  std::vector<replica_id> ids_;  // By slot, as is the next.
  std::vector<std::uint64_t> last_loans_;
  std::uint64_t loans_ = 0;
};

}  // namespace dynamo
