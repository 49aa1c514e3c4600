#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <string_view>

#include "base/status.hpp"
#include "base/units.hpp"
#include "kernels/kv_layout.hpp"
#include "kernels/step.hpp"

namespace dynamo {

/// How many whole blocks of `block_size` tokens a KV pool of `max_bytes` gets. Their tokens can be counted in an int.
inline absl::StatusOr<int> count_kv_blocks(std::uint64_t max_bytes, std::uint64_t block_bytes, int block_size) {
  if (max_bytes < block_bytes)
    return invalid("a kv_cache of {} is too small for one block of {} tokens, which takes {}", format_bytes(max_bytes),
                   block_size, format_bytes(block_bytes));
  return static_cast<int>(
      std::min<std::uint64_t>(max_bytes / block_bytes, std::numeric_limits<int>::max() / block_size));
}

/// Of one KV head. In 8 bits, the key and the value have a scale each.
inline std::size_t bytes_of_position(dtype type, const attention_shape& shape) {
  return size_of(type) * shape.stored_size() + (type == dtype::int8 ? 2 * sizeof(float) : 0);
}

/// `arrangement` names the order in which the back end keeps one layer of one block.
inline absl::StatusOr<kv_layout> lay_out_pool(const kv_spec& spec, std::string_view arrangement) {
  constexpr int min_block_size = 4;
  constexpr int max_block_size = 512;
  if (spec.type != dtype::f16 && spec.type != dtype::f32 && spec.type != dtype::int8)
    return invalid("the KV cache's dtype must be int8, f16 or f32, not {}", name_of(spec.type));
  if (spec.type == dtype::int8 && spec.attention.latent_size > 0)
    return invalid("kv_dtype int8 does not work with latent attention");
  if (spec.block_size < min_block_size || spec.block_size > max_block_size ||
      !std::has_single_bit(static_cast<unsigned>(spec.block_size)))
    return invalid("block_size must be a power of two from {} to {}, not {}", min_block_size, max_block_size,
                   spec.block_size);
  const auto& shape = spec.attention;
  const std::size_t layer_bytes = spec.block_size * shape.kv_heads * bytes_of_position(spec.type, shape);
  const std::size_t block_bytes = layer_bytes * spec.layers;
  kv_layout layout{.dtype = std::string{name_of(spec.type)},
                   .arrangement = std::string{shape.latent_size > 0 ? "latent[slot][element]" : arrangement},
                   .block_size = spec.block_size};
  DYNAMO_ASSIGN_OR_RETURN(layout.blocks, count_kv_blocks(spec.max_bytes, block_bytes, spec.block_size));
  for (int layer = 0; layer < spec.layers; ++layer)
    layout.layers.push_back({.heads = shape.kv_heads,
                             .head_size = shape.head_size,
                             .offset = layer * layer_bytes,
                             .block_stride = block_bytes,
                             .block_bytes = layer_bytes});
  return layout;
}

}  // namespace dynamo
