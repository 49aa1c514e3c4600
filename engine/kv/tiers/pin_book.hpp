#pragma once

#include <absl/container/flat_hash_map.h>

#include <chrono>
#include <optional>
#include <span>

#include "engine/kv/tiers/host_tier.hpp"

namespace dynamo {

/// Holds blocks in the host tier until their time is up. The device may evict its copy like any other, so pins never
/// take room from running sequences. A block that several prompts pin counts once against the quota.
class pin_book {
public:
  pin_book(const home_thread& home, host_tier& host) : home_{home}, host_{host} {}

  int size() const { return static_cast<int>(pins_.size()); }

  /// Returns how many of the leading blocks are pinned for `ttl` or longer. They must be on the device or the host.
  int pin(const chain_part& chain, std::chrono::milliseconds ttl);

  /// Each of these blocks that is pinned gets its whole time again.
  void renew(std::span<const block_hash> chain);

private:
  struct held_block {
    block_id slot = 0;
    std::chrono::milliseconds ttl{};
    time_point expires;
  };

  void expire();
  void expire_at(time_point when);

  const home_thread& home_;
  host_tier& host_;
  absl::flat_hash_map<block_hash, held_block> pins_;
  std::optional<time_point> next_expiry_;
};

}  // namespace dynamo
