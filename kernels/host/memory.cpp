#include "kernels/host/memory.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/units.hpp"
#include "kernels/kv_blocks.hpp"

namespace dynamo::host {
namespace {

constexpr std::size_t cache_line_bytes = 64;
constexpr std::size_t usual_slab_bytes = std::size_t{256} << 20U;
constexpr int min_block_size = 4;
constexpr int max_block_size = 512;

}  // namespace

absl::StatusOr<memory_block> arena::allocate(std::size_t bytes) {
  bytes = (bytes / cache_line_bytes + 1) * cache_line_bytes;
  if (bytes > slab_bytes_ - used_bytes_) {
    DYNAMO_ASSIGN_OR_RETURN(slab_, map_pages(std::max(bytes, usual_slab_bytes)));
    slab_bytes_ = std::max(bytes, usual_slab_bytes);
    used_bytes_ = 0;
  }
  memory_block block{slab_, slab_.get() + used_bytes_};
  used_bytes_ += bytes;
  prefer_huge_pages(slab_, used_bytes_);
  return block;
}

absl::StatusOr<std::unique_ptr<kv_pool>> paged_kv::make(const kv_spec& spec, std::string_view arrangement) {
  if (spec.type == dtype::bf16)
    return invalid("the KV cache's dtype must be f16 or f32, not bf16");
  if (spec.block_size < min_block_size || spec.block_size > max_block_size ||
      !std::has_single_bit(static_cast<unsigned>(spec.block_size)))
    return invalid("block_size must be a power of two from {} to {}, not {}", min_block_size, max_block_size,
                   spec.block_size);
  const auto& shape = spec.attention;
  const std::size_t layer_bytes = 2 * size_of(spec.type) * spec.block_size * shape.kv_heads * shape.head_size;
  const std::size_t block_bytes = layer_bytes * spec.layers;
  DYNAMO_ASSIGN_OR_RETURN(const int blocks, count_kv_blocks(spec.max_bytes, block_bytes, spec.block_size));

  auto memory = map_pages(blocks * block_bytes);
  if (!memory.ok())
    return make_error(memory.status().code(), "a kv_cache of {} is more memory than this host can provide",
                      format_bytes(spec.max_bytes));
  prefer_huge_pages(*memory, blocks * block_bytes);
  kv_layout layout{.dtype = std::string{name_of(spec.type)},
                   .arrangement = std::string{arrangement},
                   .block_size = spec.block_size,
                   .blocks = blocks};
  for (int layer = 0; layer < spec.layers; ++layer)
    layout.layers.push_back({.heads = shape.kv_heads,
                             .head_size = shape.head_size,
                             .offset = layer * layer_bytes,
                             .block_stride = block_bytes,
                             .block_bytes = layer_bytes});
  return std::make_unique<paged_kv>(spec, std::move(layout), *std::move(memory));
}

paged_kv::paged_kv(const kv_spec& spec, kv_layout layout, memory_block memory)
    : spec_{spec}, layout_{std::move(layout)}, memory_{std::move(memory)} {}

std::span<std::byte> paged_kv::memory() {
  return {memory_.get(), layout_.blocks * layout_.layers.front().block_stride};
}

}  // namespace dynamo::host
