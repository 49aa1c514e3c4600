#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/types.hpp"
#include "transport/block_hash.hpp"

namespace dynamo {

namespace pb {
class Hints;
}

/// What a policy has made of a sequence. Only the policy reads it; the default is a block of which nothing is known.
struct block_use {
  std::uint64_t when = 0;
  std::uint32_t kind = 0;
};

/// A block's claim to stay. It goes with the block from tier to tier.
struct block_stamp {
  block_use use;
  std::int32_t depth = 0;  ///< The block's place in its chain.
};

/// The cached blocks of one pool, in the order in which they should go.
class eviction_order {
public:
  virtual ~eviction_order() = default;

  virtual void insert(block_id id, const block_stamp& stamp) = 0;

  /// `stamp` is the one that it was inserted with.
  virtual void erase(block_id id, const block_stamp& stamp) = 0;

  /// There must be a block. One should not go before those that follow it in its chain.
  virtual block_id victim() = 0;
};

/// Judges which blocks will be wanted again. A worker has one, for all of its tiers.
class eviction_policy {
public:
  virtual ~eviction_policy() = default;

  /// A sequence has come. `chain` holds the hashes of its whole blocks.
  virtual block_use on_arrival(std::span<const block_hash> chain, const pb::Hints& hints, time_point now) = 0;

  /// It has run to its end, and `chain` now covers its output too. Not called for one that is cancelled.
  virtual block_use on_departure(const block_use& arrival, std::span<const block_hash> chain, int prompt_tokens,
                                 time_point now) = 0;

  /// The stamp of a block that had `held` and is given `offered`, which may be the older of the two.
  virtual block_stamp merge(const block_stamp& held, const block_stamp& offered) const = 0;

  /// For a pool of that many blocks. It must not outlive the policy.
  virtual std::unique_ptr<eviction_order> make_order(int total_blocks) const = 0;
};

}  // namespace dynamo
