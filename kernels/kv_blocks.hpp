#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/status.hpp"
#include "base/units.hpp"

namespace dynamo {

/// How many whole blocks of `block_size` tokens a KV pool of `max_bytes` gets. Their tokens can be counted in an int.
inline absl::StatusOr<int> count_kv_blocks(std::uint64_t max_bytes, std::uint64_t block_bytes, int block_size) {
  if (max_bytes < block_bytes)
    return invalid("a kv_cache of {} is too small for one block of {} tokens, which takes {}", format_bytes(max_bytes),
                   block_size, format_bytes(block_bytes));
  return static_cast<int>(
      std::min<std::uint64_t>(max_bytes / block_bytes, std::numeric_limits<int>::max() / block_size));
}

}  // namespace dynamo
