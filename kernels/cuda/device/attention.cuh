/// What the two kernels of attention agree on. Scores are kept in powers of two.
#pragma once

#include "kernels/cuda/device/common.cuh"

namespace dynamo::cuda {

/// Splits start a multiple of this after the first position, so that a short context leaves most of them idle.
inline constexpr int split_positions = 64;

/// One tile, for one KV head.
class tile_geometry {
public:
  __device__ tile_geometry(const attention_work& work, int index, int tile_count)
      : work_{work},
        tile_{work.tiles[index]},
        index_{index},
        tiles_{tile_count},
        sharing_{work.kv.shape.heads / work.kv.shape.kv_heads} {}

  __device__ int queries() const { return tile_.queries; }
  __device__ int kv_head() const { return static_cast<int>(blockIdx.y); }

  __device__ rows_view query_of(int query) const {
    return work_.qkv.from(tile_.first_row + token_of(query), head_of(query) * work_.kv.shape.head_size);
  }

  __device__ rows_view output_of(int query) const {
    return work_.out.from(tile_.first_output_row + token_of(query), head_of(query) * value_size());
  }

  __device__ float* part_of(int query, int split) const {
    const int block = (split * tiles_ + index_) * work_.kv.shape.kv_heads + kv_head();
    return work_.parts + (std::size_t(block) * work_.tile_queries + query) * (value_size() + 2);
  }

  /// The positions that a query sees.
  __device__ index_range sight_of(int query) const {
    const int end = tile_.seen_by_all > 0 ? tile_.seen_by_all : tile_.first_position + token_of(query) + 1;
    const int first = work_.window > 0 ? greater(end - work_.window, 0) : 0;
    return {first, end - first};
  }

  /// One split's share of those that any query sees.
  __device__ index_range positions_of(int split) const {
    const int first = sight_of(0).first;
    const int count = sight_of(tile_.queries - 1).end() - first;
    const int share = round_up(divide_up(count, work_.splits), split_positions);
    return {first + split * share, lesser(greater(count - split * share, 0), share)};
  }

  __device__ const std::byte* entry_at(int position, bool is_value) const {
    const auto& kv = work_.kv;
    return find_entry(kv, work_.blocks[tile_.first_block + (position >> kv.block_shift)],
                      position & ((1 << kv.block_shift) - 1), kv_head(), is_value);
  }

  __device__ int value_size() const {
    return work_.kv.shape.latent_size > 0 ? work_.kv.shape.latent_size : work_.kv.shape.head_size;
  }

private:
  __device__ int token_of(int query) const { return (tile_.first_query + query) / sharing_; }
  __device__ int head_of(int query) const { return kv_head() * sharing_ + (tile_.first_query + query) % sharing_; }

  const attention_work& work_;
  query_tile tile_;
  int index_;
  int tiles_;
  int sharing_;
};

/// What scores are measured from. Minus infinity, where nothing has been seen, would make NaN.
__device__ inline float origin_for(float highest) {
  return highest == -INFINITY ? 0 : highest;
}

}  // namespace dynamo::cuda
