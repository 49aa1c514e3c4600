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
#include "engine/scheduler/urgency.hpp"
#include "engine/timing/step_fit.hpp"

namespace dynamo {

using worker_slot = prefix_index::slot;

/// What a decision reads of a worker, kept small so that a thousand pass quickly.
struct worker_view {
  replica_id id = 0;
  worker_slot slot = 0;
  bool heard = false;  ///< It has sent a status, so it knows this router.
  bool draining = false;
  bool pulls = false;             ///< It takes prefixes from its peers.
  std::uint32_t link_domain = 0;  ///< Equal for workers that NVLink joins. 0 if that is unknown.
  int max_batch = 0;
  int total_blocks = 0;
  int free_blocks = 0;
  float filled = 0;  ///< The share of its blocks that are not free.
  backlog load;  ///< What it last reported, from all routers, and what this one has sent it that it had not yet got.
  double staying = 1;  ///< The share of its streams that a new one would meet, as far as their expected outputs tell.
  worker_costs costs{step_fit::typical};
  /// The chance that a block which it evicts would have been used again: high where the cache turns over fast.
  double eviction_risk = 0.5;
  std::uint64_t last_booking = 0;  ///< A serial number; higher is more recent.

  bool is_full() const { return load.sequences >= max_batch || load.blocks >= total_blocks; }

  /// Whether it could start on a sequence that needs so many more blocks. One with nothing else to do must try.
  bool has_room_for(int blocks) const { return load.sequences == 0 || load.blocks + blocks <= total_blocks; }
};

/// Where a job stands among the others.
struct precedence {
  urgency worth;
  std::uint64_t number = 0;  ///< Its place in the order of arrival.
  std::uint64_t passes = 0;  ///< The number of a job that waits for room and whose turn it is, or 0.
};

/// What is booked on a worker for one sequence.
struct share {
  backlog load;
  std::shared_ptr<const block_chain> chain;
  precedence standing;
  double brevity = 0;  ///< The share of a usual output by which its stream is expected to be shorter.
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

  /// The workers as a job finds them, by slot; `scratch` holds them if they differ from `views()`.
  ///
  /// A worker serves the more urgent first, so on a decode worker less urgent work leaves its room to the job, up to as
  /// much again as the worker holds, and most of its prompts do not delay the job. A job that passes another may go
  /// only where such work is older than that other: there is only so much of it, so the other's room does come. An idle
  /// job finds room everywhere, as its conversation's next turn will in the end.
  std::span<const worker_view> views_for(const precedence& job, std::vector<worker_view>& scratch) const;

  /// Whether something less urgent is booked anywhere.
  bool outranks_some(const urgency& worth) const { return !levels_.empty() && levels_.begin()->first < worth; }

  /// What each slot holds of `chain`.
  void match(const block_chain& chain, std::vector<holding>& holdings) const;

  /// Adds to such a match what the devices will soon hold because of recent bookings.
  void add_promised(const block_chain& chain, std::span<holding> holdings) const;

  /// How many leading blocks of `chain` a sequence that is booked on the worker holds, up to `at_most`.
  std::uint32_t shared_with_running(const worker_view& worker, const block_chain& chain, std::uint32_t at_most) const;

private:
  /// A sum of shares.
  struct level {
    int sequences = 0;
    int blocks = 0;
    double prompt_tokens = 0;
  };

  struct account {
    bool preempts = false;  // A prefill worker does not: its blocks are promised to a decode worker.
    block_feed feed;
    pb::Backlog reported;
    std::map<sequence_id, share> booked;
    std::map<sequence_id, backlog> unseen;  // Of those, the ones that `reported` does not count.
    std::map<urgency, level> levels;        // Of `booked`, as is the next.
    double brevity = 0;
    double turnover = 0;  // The share of its pool that it has filled lately.
  };

  struct promise {
    worker_slot slot = 0;
    sequence_id id = 0;
    block_hash first;
    std::shared_ptr<const block_chain> chain;
  };

  void count(worker_slot slot, const share& what, int sign);
  void yield_to(const precedence& job, worker_view& view) const;
  void sum_load(worker_slot slot);
  void rate_eviction(worker_slot slot);
  void compare_workers(time_point now);

  prefix_index index_;
  absl::flat_hash_map<replica_id, worker_slot> slots_;
  std::vector<worker_view> views_;  // A free slot has the id 0.
  std::vector<account> accounts_;
  std::vector<measurement> speeds_;
  std::vector<promise> promises_;  // The latest prompts that are still being computed or fetched.
  std::map<urgency, int> levels_;  // How many shares are booked at each.
  std::uint64_t bookings_ = 0;
  double mean_turnover_ = 0;
  double new_turnover_ = 0;
  time_point next_comparison_;
};

}  // namespace dynamo
