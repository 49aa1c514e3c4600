#pragma once

#include <absl/container/flat_hash_set.h>

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "engine/kv/tiers/fault_gate.hpp"
#include "engine/kv/tiers/host_tier.hpp"

namespace dynamo {

/// The disk or the object store. Writes go on behind the worker's back, and are dropped if the store falls behind.
/// Reads are answered in bounded time, and every fault is a miss.
class store_tier {
public:
  /// `key` names it in the log.
  store_tier(const home_thread& home, std::string_view key, const disk_store& store, host_tier& host,
             const eviction_policy& policy);

  /// What it holds. Null for a store that others fill too, which has to be asked.
  block_pool* index() { return index_ ? &*index_ : nullptr; }
  const block_pool* index() const { return index_ ? &*index_ : nullptr; }

  std::uint64_t written_blocks() const { return written_; }
  std::uint64_t failures() const { return failures_; }
  bool is_readable() const { return overdue_ == 0 && reads_.is_open(home_.now()); }

  /// Writes those of a chain's blocks that it lacks, as long as the host tier or the device still has them.
  void keep(chain_part chain);

  /// Asks a shared store how many of the leading blocks it holds.
  void find(const block_chain& hashes, std::function<void(int)> done);

  /// Brings some of the leading blocks to the host tier, or none. `done` must release their slots.
  void load(chain_part part, std::function<void(host_tier::slots)> done);

private:
  struct load_request {
    chain_part part;
    std::function<void(host_tier::slots)> done;
  };

  /// Returns what to call when the store answers, which is false if `give_up` has run instead.
  std::function<bool()> watch(int blocks, std::function<void()> give_up);
  void start_loads();
  void start_load(load_request request);
  void on_loaded(const chain_part& part, int blocks, const absl::Status& status);
  void start_writing();
  void write_from(int next);
  void write(const chain_part& part, const host_tier::slots& slots);
  void finish_writing();
  void note_success(fault_gate& gate);
  void note_fault(fault_gate* gate, const absl::Status& cause);

  const home_thread& home_;
  std::string_view key_;
  block_medium& medium_;
  host_tier& host_;
  std::optional<block_pool> index_;
  absl::flat_hash_set<block_hash> holes_;  // A shared store lacks these, whatever `find` says.

  std::deque<load_request> loads_;
  int loading_ = 0;
  int overdue_ = 0;
  std::deque<chain_part> unwritten_;  // The first is being written.
  std::vector<block_id> kept_;        // Its blocks in the index, held so that it does not evict its own head.

  fault_gate reads_;
  fault_gate writes_;
  outage_watch outage_;
  outage_watch losses_;
  bool is_logged_as_failing_ = false;
  std::uint64_t written_ = 0;
  std::uint64_t failures_ = 0;
};

}  // namespace dynamo
