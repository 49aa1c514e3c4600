#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "transport/block_hash.hpp"

namespace dynamo {

/// Knows exactly which workers hold which blocks. Workers are small numbers that the caller hands out and reuses.
class prefix_index {
public:
  using slot = std::uint32_t;

  prefix_index();
  prefix_index(prefix_index&&) noexcept;
  prefix_index& operator=(prefix_index&&) noexcept;
  ~prefix_index();

  /// Any order is right, and that of a sequence is the fastest. A block that the worker holds already is skipped.
  void store(slot worker, std::span<const block_hash> blocks);

  /// A block that the worker does not hold is skipped.
  void remove(slot worker, std::span<const block_hash> blocks);

  /// Forgets all that the worker holds.
  void clear(slot worker);

  /// Sets `overlaps[worker]` to the number of leading blocks of `chain` that the worker holds with no gap. `overlaps`
  /// has an element for every worker that holds a block.
  void match(std::span<const block_hash> chain, std::span<std::uint32_t> overlaps) const;

  /// The number of different blocks that some worker holds.
  std::size_t size() const;

  std::size_t memory_bytes() const;

private:
  struct state;
  std::unique_ptr<state> state_;
};

}  // namespace dynamo
