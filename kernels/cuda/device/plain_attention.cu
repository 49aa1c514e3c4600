// Attention for any shape and dtype, and the merge of splits. A warp takes one query.
#include "kernels/cuda/device/attention.cuh"

namespace dynamo::cuda {
namespace {

constexpr int merge_warps = 4;

__device__ float element_of(const kv_view& kv, const std::byte* entry, int index) {
  return kv.is_full ? reinterpret_cast<const float*>(entry)[index]
                    : widen_f16(reinterpret_cast<const std::uint16_t*>(entry)[index]);
}

/// In each round a lane scores one position, and then sums its own elements over all of them.
__global__ void plain_attention_kernel(attention_work work) {
  const tile_geometry tile{work, static_cast<int>(blockIdx.x) / work.tile_queries};
  const int query = static_cast<int>(blockIdx.x) % work.tile_queries;
  if (query >= tile.queries())
    return;
  const int lane = lane_index();
  const int size = work.kv.shape.head_size;
  const int values = tile.value_size();
  auto* weights = reinterpret_cast<float*>(shared_memory());
  float* elements = weights + warp_lanes;
  float* sums = elements + size;
  for (int i = lane; i < size; i += warp_lanes)
    elements[i] = load(tile.query_of(query), 0, i) * work.scale * log2_e;
  for (int i = lane; i < values; i += warp_lanes)
    sums[i] = 0;
  sync_warp();

  const auto seen = tile.positions().within(tile.sight_of(query));
  float highest = -INFINITY;
  float total = 0;
  for (int first = seen.first; first < seen.end(); first += warp_lanes) {
    const int count = lesser(seen.end() - first, warp_lanes);
    float score = -INFINITY;
    if (lane < count) {
      const std::byte* key = tile.entry_at(first + lane, false);
      score = 0;
      for (int i = 0; i < size; ++i)
        score += elements[i] * element_of(work.kv, key, i);
    }
    const float higher = greater(highest, join_lanes(score, maximizing{}));
    const float fading = quick_exp2(highest - origin_for(higher));
    highest = higher;
    weights[lane] = quick_exp2(score - origin_for(highest));
    total = total * fading + join_lanes(weights[lane], summing{});
    sync_warp();
    for (int i = lane; i < values; i += warp_lanes) {
      float sum = sums[i] * fading;
      for (int place = 0; place < count; ++place)
        sum += weights[place] * element_of(work.kv, tile.entry_at(first + place, true), i);
      sums[i] = sum;
    }
    sync_warp();
  }

  if (tile.splits() == 1) {
    for (int i = lane; i < values; i += warp_lanes)
      store(tile.output_of(query), 0, i, sums[i] / total);
    return;
  }
  float* part = tile.part_of(query, tile.split());
  for (int i = lane; i < values; i += warp_lanes)
    part[i] = sums[i];
  if (lane == 0) {
    part[values] = highest;
    part[values + 1] = total;
  }
}

/// Each warp takes 32 values of some queries, in the blocks of a tile's first split. The values of a part with no
/// weight have not been written.
__global__ void __launch_bounds__(merge_warps* warp_lanes) merge_kernel(attention_work work) {
  const tile_geometry tile{work, static_cast<int>(blockIdx.x)};
  if (tile.splits() == 1 || tile.split() > 0)
    return;
  const int values = tile.value_size();
  float* shares = reinterpret_cast<float*>(shared_memory()) + warp_index() * most_splits;
  for (int query = warp_index(); query < tile.queries(); query += merge_warps) {
    float highest = -INFINITY;
    for (int split = lane_index(); split < tile.splits(); split += warp_lanes)
      highest = greater(highest, tile.part_of(query, split)[values]);
    highest = join_lanes(highest, maximizing{});
    sync_warp();
    float total = 0;
    for (int split = lane_index(); split < tile.splits(); split += warp_lanes) {
      shares[split] = quick_exp2(tile.part_of(query, split)[values] - highest);
      total += shares[split] * tile.part_of(query, split)[values + 1];
    }
    total = join_lanes(total, summing{});
    sync_warp();
    const int i = static_cast<int>(blockIdx.z) * warp_lanes + lane_index();
    if (i >= values)
      continue;
    float sum = 0;
#pragma unroll 8
    for (int split = 0; split < tile.splits(); ++split) {
      const float value = tile.part_of(query, split)[i];
      sum += shares[split] > 0 ? shares[split] * value : 0;
    }
    store(tile.output_of(query), 0, i, sum / total);
  }
}

}  // namespace

void attend_plainly(launch_queue& queue, int tiles, const attention_work& work) {
  const auto& shape = work.kv.shape;
  launch(queue, plain_attention_kernel, dim3(tiles * work.tile_queries, shape.kv_heads), warp_lanes,
         (warp_lanes + shape.head_size + shape.value_size()) * sizeof(float), work);
}

void merge_splits(launch_queue& queue, int tiles, const attention_work& work) {
  const auto& shape = work.kv.shape;
  launch(queue, merge_kernel, dim3(tiles, shape.kv_heads, divide_up(shape.value_size(), warp_lanes)),
         merge_warps * warp_lanes, merge_warps * most_splits * sizeof(float), work);
}

}  // namespace dynamo::cuda
