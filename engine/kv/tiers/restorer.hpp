#pragma once

#include <absl/container/flat_hash_map.h>

#include <array>
#include <functional>
#include <memory>

#include "engine/kv/cache_backing.hpp"
#include "engine/kv/tiers/store_tier.hpp"
#include "engine/timing/step_fit.hpp"
#include "engine/timing/transfer_meter.hpp"

namespace dynamo {

/// The medium through which a peer's blocks reach the device, for use at once. Null if that peer is not to be asked.
using peer_media = std::function<block_medium*(replica_id)>;

/// Fills a sequence's blocks on the device, run by run, each from the nearest source that has it: the host tier, the
/// disk, a peer, the object store. Any but the first must have been faster, lately, than computing would be.
class restorer {
public:
  struct sources {
    block_pool& device;
    host_tier& host;
    store_tier* disk = nullptr;
    store_tier* object = nullptr;
    peer_media peers;
  };

  /// Of one source.
  struct account {
    std::uint64_t sought_blocks = 0;
    std::uint64_t restored_blocks = 0;
    std::uint64_t failures = 0;  ///< Of copies to the device. A store counts its own.
    double seconds = 0;
    transfer_meter meter;
  };

  restorer(const home_thread& home, sources from, const step_fit& steps, int block_size)
      : home_{home}, from_{std::move(from)}, steps_{steps}, block_size_{block_size} {}

  const account& account_of(pb::Tier tier) const { return accounts_[tier]; }

  /// As in `cache_backing`.
  int expected_blocks(std::span<const block_hash> chain, const peer_hint& hint) const;
  bool start(block_table& table, const peer_hint& hint, std::function<void(pb::Restored)> done);
  void cancel(const block_table& table);

private:
  struct job;
  using job_ptr = std::shared_ptr<job>;

  bool beats_computing(const transfer_meter& source, int first, int blocks, double delay = 0) const;
  bool is_worth_pulling(replica_id peer, int first, int blocks) const;
  void note_pull(replica_id peer, int blocks, time_point::duration took);

  /// These are false if they have started nothing.
  bool start_next(const job_ptr& work);
  bool try_store(const job_ptr& work, pb::Tier tier, store_tier* store);
  bool try_peer(const job_ptr& work);

  void copy_from_host(const job_ptr& work, pb::Tier origin, const host_tier::slots& slots);
  void copy_to_device(const job_ptr& work, pb::Tier origin, block_medium& medium, int blocks, host_tier::slots slots);
  void go_on(const job_ptr& work);
  void count_sought(const job& work);

  const home_thread& home_;
  sources from_;
  const step_fit& steps_;
  int block_size_;
  std::array<account, pb::Tier_ARRAYSIZE> accounts_;
  absl::flat_hash_map<replica_id, transfer_meter> peers_;
  transfer_meter lookups_{4};  // In the object store.
  absl::flat_hash_map<const block_table*, job_ptr> jobs_;
};

}  // namespace dynamo
