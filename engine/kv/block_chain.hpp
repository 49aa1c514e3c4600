#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/block_hash.hpp"

namespace dynamo {

/// The hashes of a sequence's blocks, in order.
using block_chain = std::vector<block_hash>;

/// Blocks that have entered a pool's cache, or left it, one after another.
struct block_run {
  bool stored = false;
  std::vector<block_hash> hashes;
};

/// How many leading blocks two chains share. Equal hashes have equal ancestors, so bisection finds the first
/// difference.
inline std::uint32_t common_blocks(std::span<const block_hash> a, std::span<const block_hash> b) {
  std::size_t low = 0;
  for (auto high = std::min(a.size(), b.size()); low < high;) {
    if (const auto middle = (low + high) / 2; a[middle] == b[middle])
      low = middle + 1;
    else
      high = middle;
  }
  return static_cast<std::uint32_t>(low);
}

}  // namespace dynamo
