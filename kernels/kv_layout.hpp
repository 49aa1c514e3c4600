#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace dynamo {

/// Where one layer's keys and values lie in a pool: block b takes `block_bytes` from `offset + b * block_stride`.
struct kv_layer {
  std::int32_t heads = 0;
  std::int32_t head_size = 0;
  std::size_t offset = 0;
  std::size_t block_stride = 0;
  std::size_t block_bytes = 0;
};

/// The KV pool of one rank. Code above the back end moves blocks by this description and never looks inside one.
struct kv_layout {
  std::string dtype;
  std::string arrangement;  ///< Names the order of the elements inside a block, which the back end chooses.
  std::int32_t block_size = 0;
  std::int32_t blocks = 0;
  std::int32_t rank = 0;
  std::int32_t ranks = 1;
  std::vector<kv_layer> layers;
};

}  // namespace dynamo
