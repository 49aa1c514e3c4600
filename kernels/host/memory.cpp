#include "kernels/host/memory.hpp"

#include <algorithm>
#include <utility>

#include "base/units.hpp"
#include "kernels/kv_blocks.hpp"

namespace dynamo::host {
namespace {

constexpr std::size_t cache_line_bytes = 64;
constexpr std::size_t usual_slab_bytes = std::size_t{256} << 20U;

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
  DYNAMO_ASSIGN_OR_RETURN(auto layout, lay_out_pool(spec, arrangement));
  const std::size_t bytes = layout.blocks * layout.layers.front().block_stride;
  auto memory = map_pages(bytes);
  if (!memory.ok())
    return make_error(memory.status().code(), "a kv_cache of {} is more memory than this host can provide",
                      format_bytes(spec.max_bytes));
  prefer_huge_pages(*memory, bytes);
  return std::make_unique<paged_kv>(spec, std::move(layout), *std::move(memory));
}

paged_kv::paged_kv(const kv_spec& spec, kv_layout layout, memory_block memory)
    : spec_{spec}, layout_{std::move(layout)}, memory_{std::move(memory)} {}

std::span<std::byte> paged_kv::memory() {
  return {memory_.get(), layout_.blocks * layout_.layers.front().block_stride};
}

}  // namespace dynamo::host
