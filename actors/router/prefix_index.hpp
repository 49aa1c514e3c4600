#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "actors/router/index/holding.hpp"
#include "transport/block_hash.hpp"

namespace dynamo {

/// Knows exactly which tiers of which workers hold which blocks. Workers are small numbers that the caller hands out
/// and reuses.
class prefix_index {
public:
  using slot = std::uint32_t;
  enum class tier : std::uint8_t { device, host, disk };

  prefix_index();
  prefix_index(prefix_index&&) noexcept;
  prefix_index& operator=(prefix_index&&) noexcept;
  ~prefix_index();

  /// Any order is right, and that of a sequence is the fastest. A block that the tier holds already is skipped.
  void store(slot worker, std::span<const block_hash> blocks, tier level = tier::device);

  /// A block that the tier does not hold is skipped.
  void remove(slot worker, std::span<const block_hash> blocks, tier level = tier::device);

  /// Forgets all that the worker holds.
  void clear(slot worker);

  /// Sets what each worker holds of `chain`. `holdings` has an element for every worker that holds a block.
  void match(std::span<const block_hash> chain, std::span<holding> holdings) const;

  /// The number of different blocks that some worker holds.
  std::size_t size() const;

  std::size_t memory_bytes() const;

private:
  struct state;
  std::unique_ptr<state> state_;
};

}  // namespace dynamo
