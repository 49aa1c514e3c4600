/// What the two kernels of attention agree on. Scores are kept in powers of two.
#pragma once

#include "kernels/cuda/device/common.cuh"

namespace dynamo::cuda {

/// One tile, for one KV head.
class tile_geometry {
public:
  __device__ tile_geometry(const attention_work& work, int index)
      : work_{work}, tile_{work.tiles[index]}, sharing_{work.kv.shape.heads / work.kv.shape.kv_heads} {}

  __device__ int queries() const { return tile_.queries; }
  __device__ int split() const { return tile_.split; }
  __device__ int splits() const { return tile_.splits; }
  __device__ int kv_head() const { return static_cast<int>(blockIdx.y); }

  __device__ rows_view query_of(int query) const {
    return work_.qkv.from(tile_.first_row + token_of(query), head_of(query) * work_.kv.shape.head_size);
  }

  __device__ rows_view output_of(int query) const {
    return work_.out.from(tile_.first_output_row + token_of(query), head_of(query) * value_size());
  }

  __device__ float* part_of(int query, int split) const {
    const int block = (tile_.first_part + split) * work_.kv.shape.kv_heads + kv_head();
    return work_.parts + (std::size_t(block) * work_.tile_queries + query) * (value_size() + 2);
  }

  /// The positions that a query sees.
  __device__ index_range sight_of(int query) const {
    const int end = tile_.seen_by_all > 0 ? tile_.seen_by_all : tile_.first_position + token_of(query) + 1;
    const int first = work_.window > 0 ? greater(end - work_.window, 0) : 0;
    return {first, end - first};
  }

  /// This split's share of those that any query sees.
  __device__ index_range positions() const {
    const int first = sight_of(0).first;
    const int count = sight_of(tile_.queries - 1).end() - first;
    const int share = round_up(divide_up(count, tile_.splits), split_positions);
    return {first + split() * share, lesser(greater(count - split() * share, 0), share)};
  }

  __device__ block_id block_at(int position) const {
    return work_.blocks[tile_.first_block + (position >> work_.kv.block_shift)];
  }

  __device__ const std::byte* entry_in(block_id block, int position, bool is_value) const {
    return find_entry(work_.kv, block, position & ((1 << work_.kv.block_shift) - 1), kv_head(), is_value);
  }

  __device__ const std::byte* entry_at(int position, bool is_value) const {
    return entry_in(block_at(position), position, is_value);
  }

  __device__ int value_size() const {
    return work_.kv.shape.latent_size > 0 ? work_.kv.shape.latent_size : work_.kv.shape.head_size;
  }

private:
  __device__ int token_of(int query) const { return (tile_.first_query + query) / sharing_; }
  __device__ int head_of(int query) const { return kv_head() * sharing_ + (tile_.first_query + query) % sharing_; }

  const attention_work& work_;
  query_tile tile_;
  int sharing_;
};

/// What scores are measured from. Minus infinity, where nothing has been seen, would make NaN.
__device__ inline float origin_for(float highest) {
  return highest == -INFINITY ? 0 : highest;
}

}  // namespace dynamo::cuda
