#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "actors/router/block_feed.hpp"
#include "actors/router/calibration.hpp"
#include "actors/router/prefix_index.hpp"
#include "actors/topology.hpp"
#include "engine/kv/block_chain.hpp"
#include "engine/timing/step_fit.hpp"

namespace dynamo {

using worker_slot = prefix_index::slot;

/// What a decision reads of a worker, kept small so that a thousand pass quickly.
struct worker_view {
  replica_id id = 0;
  bool heard = false;  ///< It has sent a status, so it knows this router.
  bool draining = false;
  int max_batch = 0;
  int total_blocks = 0;
  int free_blocks = 0;
  backlog load;  ///< What it last reported, from all routers, and what this one has sent it that it had not yet got.
  worker_costs costs{step_fit::typical};
  /// The chance that a block which it evicts would have been used again: high where the cache turns over fast.
  double eviction_risk = 0.5;
  std::uint64_t last_booking = 0;  ///< A serial number; higher is more recent.

  bool is_full() const { return load.sequences >= max_batch || load.blocks >= total_blocks; }

  /// Whether it could start on a sequence that needs so many more blocks. One with nothing else to do must try.
  bool has_room_for(int blocks) const { return load.sequences == 0 || load.blocks + blocks <= total_blocks; }
};

/// What is booked on a worker for one sequence.
struct share {
  backlog load;
  std::shared_ptr<const block_chain> chain;
};

/// All that a router knows of the workers: their blocks, their load and their speed.
class worker_table {
public:
  /// A worker that has left takes its blocks and bookings with it. One that comes back starts afresh.
  void on_topology(const topology& members);

  block_feed::outcome on_status(replica_id worker, const pb::WorkerStatus& status, time_point now);

  /// Counts `what` at once, so that a burst spreads out before any worker has reported.
  void book(replica_id worker, sequence_id id, share what);

  /// The prompt's blocks are in the worker's cache, so the index speaks for them now.
  void note_prefilled(replica_id worker, sequence_id id);

  /// An unknown worker or sequence is ignored.
  void release(replica_id worker, sequence_id id);

  worker_slot slot_of(replica_id worker) const { return slots_.at(worker); }
  std::span<const worker_view> views() const { return views_; }
  const prefix_index& index() const { return index_; }

  /// How many leading blocks of `chain` each slot holds, or soon will because of a recent booking.
  void match(const block_chain& chain, std::vector<std::uint32_t>& overlaps) const;

  /// How many leading blocks of `chain` a sequence that is booked on the worker holds, up to `at_most`.
  std::uint32_t shared_with_running(const worker_view& worker, const block_chain& chain, std::uint32_t at_most) const;

private:
  struct account {
    block_feed feed;
    pb::Backlog reported;
    std::map<sequence_id, std::shared_ptr<const block_chain>> booked;
    std::map<sequence_id, backlog> unseen;  // Of those, the ones that `reported` does not count.
    double turnover = 0;                    // The share of its pool that it has filled lately.
  };

  struct promise {
    worker_slot slot = 0;
    sequence_id id = 0;
    block_hash first;
    std::shared_ptr<const block_chain> chain;
  };

  void sum_load(worker_slot slot);
  void rate_eviction(worker_slot slot);
  void compare_workers(time_point now);

  prefix_index index_;
  absl::flat_hash_map<replica_id, worker_slot> slots_;
  std::vector<worker_view> views_;  // A free slot has the id 0.
  std::vector<account> accounts_;
  std::vector<measurement> speeds_;
  std::vector<promise> promises_;  // The latest prompts that are still being computed or fetched.
  std::uint64_t bookings_ = 0;
  double mean_turnover_ = 0;
  double new_turnover_ = 0;
  time_point next_comparison_;
};

}  // namespace dynamo
