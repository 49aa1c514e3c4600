#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "base/pages.hpp"
#include "kernels/backend.hpp"

namespace dynamo::host {

using dynamo::memory_block;

/// Packs buffers side by side, so that small ones share huge pages too. A slab is freed with its last buffer.
class arena {
public:
  absl::StatusOr<memory_block> allocate(std::size_t bytes);

private:
  memory_block slab_;
  std::size_t slab_bytes_ = 0;
  std::size_t used_bytes_ = 0;
};

/// A KV pool in host memory.
class paged_kv final : public kv_pool {
public:
  static absl::StatusOr<std::unique_ptr<kv_pool>> make(const kv_spec& spec, std::string_view arrangement);

  paged_kv(const kv_spec& spec, kv_layout layout, memory_block memory);

  const kv_layout& layout() const override { return layout_; }
  std::span<std::byte> memory() override;
  const kv_spec& spec() const { return spec_; }

  std::byte* block(int layer, block_id id) const {
    const auto& place = layout_.layers[layer];
    return memory_.get() + place.offset + id * place.block_stride;
  }

private:
  kv_spec spec_;
  kv_layout layout_;
  memory_block memory_;
};

}  // namespace dynamo::host
