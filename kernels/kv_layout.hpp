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

/// How a replica's pool is divided among its ranks. Each of `data` groups has an equal run of the blocks, and each of a
/// group's `tensor` ranks has its `share_of` the heads. Rank r is member r % tensor of group r / tensor.
struct kv_spread {
  int tensor = 1;
  int data = 1;

  int ranks() const { return tensor * data; }
};

/// A KV pool, as if one rank held it. Code above the back end moves blocks by this description, and knows only that a
/// layer of a block is its heads, one after the other.
struct kv_layout {
  std::string dtype;
  std::string arrangement;  ///< Names the order of the elements inside a block, which the back end chooses.
  std::int32_t block_size = 0;
  std::int32_t blocks = 0;
  kv_spread spread;
  std::vector<kv_layer> layers;
};

}  // namespace dynamo
