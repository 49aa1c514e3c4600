#include "engine/executor.hpp"

#include <algorithm>
#include <limits>

#include "base/units.hpp"

namespace dynamo {

absl::StatusOr<int> count_blocks(const executor_options& options, std::uint64_t block_bytes) {
  if (options.kv_cache_bytes < block_bytes)
    return invalid("kv_cache is {}, and one block takes {}", format_bytes(options.kv_cache_bytes),
                   format_bytes(block_bytes));
  return static_cast<int>(std::min<std::uint64_t>(options.kv_cache_bytes / block_bytes,
                                                  std::numeric_limits<int>::max() / options.block_size));
}

}  // namespace dynamo
