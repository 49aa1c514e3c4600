#include "engine/executor.hpp"

#include "kernels/kv_blocks.hpp"

namespace dynamo {

absl::StatusOr<int> count_blocks(const executor_options& options, std::uint64_t block_bytes) {
  return count_kv_blocks(options.kv_cache_bytes, block_bytes, options.block_size);
}

}  // namespace dynamo
