#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "engine/kv/cache_backing.hpp"
#include "engine/kv/tiers/pin_book.hpp"
#include "engine/kv/tiers/restorer.hpp"
#include "engine/kv/tiers/store_tier.hpp"

namespace dynamo {

/// One worker's KV below its device. Blocks are written through to every tier while the device still has them, so
/// evicting one never waits for a copy, and each tier evicts on its own.
class tiered_cache final : public cache_backing {
public:
  /// The rest of the worker, which must outlive this.
  struct surroundings {
    block_pool& device;
    const eviction_policy& policy;
    const step_fit& steps;
    int block_size = 0;
    peer_media peers;
  };

  tiered_cache(home_thread home, tier_set tiers, const surroundings& worker);

  int on_arrival(std::span<const block_hash> chain, const peer_hint& hint) override;
  bool restore(block_table& table, const peer_hint& hint, std::function<void(pb::Restored)> done) override;
  void cancel_restore(const block_table& table) override { restorer_.cancel(table); }
  void keep(const block_table& table) override;
  int blocks_held_for_copies() const override { return host_.sole_holds(); }
  pb::Pin pin(const block_table& table, int blocks, std::chrono::milliseconds ttl) override;

  void renew_pins(std::span<const block_hash> hashes) { pins_.renew(hashes); }

  /// Brings some of the leading blocks from the disk to the host tier, for a peer. False, with no call, if it has none.
  bool raise_from_disk(block_chain hashes, std::function<void()> done);

  /// The pools that routers are told of, the device's first.
  std::vector<std::pair<pb::Tier, block_pool*>> pools();
  const block_pool& host_pool() const { return host_.pool(); }

  /// Of a token's way to the device from there; 0 if unknown.
  double seconds_per_token(pb::Tier tier) const;

  void describe(pb::Load& load) const;

private:
  home_thread home_;
  tier_set tiers_;
  block_pool& device_;
  int block_size_;
  host_tier host_;
  std::unique_ptr<store_tier> disk_;
  std::unique_ptr<store_tier> object_;
  pin_book pins_;
  restorer restorer_;
};

}  // namespace dynamo
