// Attention for any shape and dtype, and the merge of splits. A warp takes one query.
#include "kernels/cuda/device/attention.cuh"

namespace dynamo::cuda {
namespace {

__device__ float element_of(const kv_view& kv, const std::byte* entry, int index) {
  return kv.is_full ? reinterpret_cast<const float*>(entry)[index]
                    : widen_f16(reinterpret_cast<const std::uint16_t*>(entry)[index]);
}

__device__ tile_geometry tile_of_block(const attention_work& work) {
  return {work, static_cast<int>(blockIdx.x) / work.tile_queries, static_cast<int>(gridDim.x) / work.tile_queries};
}

/// In each round a lane scores one position, and then sums its own elements over all of them.
__global__ void plain_attention_kernel(attention_work work) {
  const auto tile = tile_of_block(work);
  const int query = static_cast<int>(blockIdx.x) % work.tile_queries;
  if (query >= tile.queries())
    return;
  const auto split = static_cast<int>(blockIdx.z);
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

  const auto seen = tile.positions_of(split).within(tile.sight_of(query));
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

  if (work.splits == 1) {
    for (int i = lane; i < values; i += warp_lanes)
      store(tile.output_of(query), 0, i, sums[i] / total);
    return;
  }
  float* part = tile.part_of(query, split);
  for (int i = lane; i < values; i += warp_lanes)
    part[i] = sums[i];
  if (lane == 0) {
    part[values] = highest;
    part[values + 1] = total;
  }
}

/// The values of a part with no weight are not read.
__global__ void merge_kernel(attention_work work) {
  const auto tile = tile_of_block(work);
  const int query = static_cast<int>(blockIdx.x) % work.tile_queries;
  if (query >= tile.queries())
    return;
  const int values = tile.value_size();
  float highest = -INFINITY;
  for (int split = 0; split < work.splits; ++split)
    highest = greater(highest, tile.part_of(query, split)[values]);
  for (int i = thread_index(); i < values; i += thread_count()) {
    float total = 0;
    float sum = 0;
    for (int split = 0; split < work.splits; ++split) {
      if (const float* part = tile.part_of(query, split); part[values + 1] > 0) {
        const float weight = quick_exp2(part[values] - highest);
        total += weight * part[values + 1];
        sum += weight * part[i];
      }
    }
    store(tile.output_of(query), 0, i, sum / total);
  }
}

}  // namespace

void attend_plainly(launch_queue& queue, int tiles, const attention_work& work) {
  const auto& shape = work.kv.shape;
  launch(queue, plain_attention_kernel, dim3(tiles * work.tile_queries, shape.kv_heads, work.splits), warp_lanes,
         (warp_lanes + shape.head_size + shape.value_size()) * sizeof(float), work);
}

void merge_splits(launch_queue& queue, int tiles, const attention_work& work) {
  const auto& shape = work.kv.shape;
  launch(queue, merge_kernel, dim3(tiles * work.tile_queries, shape.kv_heads), threads_for(shape.value_size(), 128), 0,
         work);
}

}  // namespace dynamo::cuda
