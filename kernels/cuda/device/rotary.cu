// The norms of heads, the rotary embedding and the store of KV, in one pass. A warp takes one head of one row.
#include <cfloat>

#include "kernels/cuda/device/common.cuh"

namespace dynamo::cuda {
namespace {

constexpr int heads_in_block = 4;

struct float_pair {
  float first;
  float second;
};

__device__ float_pair rotated(const rotary_work& work, const row_facts& row, int pair, float x, float y) {
  if (work.frequencies == nullptr)
    return {x, y};
  const int axis = work.axes == nullptr ? 0 : static_cast<int>(work.axes[pair]);
  const float angle = static_cast<float>(row.positions[axis]) * work.frequencies[pair];
  // 2 pi comes in two parts, so that millions of turns are taken off exactly enough.
  const float turns = rintf(angle * 0.159154943F);
  float sine = 0;
  float cosine = 0;
  quick_sincos(fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle)), sine, cosine);
  return {work.amplitude * (x * cosine - y * sine), work.amplitude * (y * cosine + x * sine)};
}

/// What the norm multiplies the first `size` elements by, beside its scale.
__device__ float norm_factor(const rows_view& head, int size, const norm_view& norm) {
  float squares = 0;
  for (int i = lane_index(); i < size; i += warp_lanes)
    squares += load(head, 0, i) * load(head, 0, i);
  return 1 / sqrtf(join_lanes(squares, summing{}) / static_cast<float>(size) + norm.epsilon);
}

__device__ void keep(const kv_view& kv, int slot, int head, bool is_value, int element, float value) {
  if (kv.data == nullptr)
    return;
  std::byte* entry = find_entry(kv, slot >> kv.block_shift, slot & ((1 << kv.block_shift) - 1), head, is_value);
  if (kv.is_full)
    reinterpret_cast<float*>(entry)[element] = clamped(value, FLT_MAX);
  else
    reinterpret_cast<std::uint16_t*>(entry)[element] =
        static_cast<std::uint16_t>(f16_pair(clamped(value, largest_f16), 0));
}

__device__ void take_head(const rotary_work& work, int row, int head) {
  const auto& shape = work.kv.shape;
  const row_facts& facts = work.rows[row];
  const int size = shape.head_size;
  const auto elements = work.qkv.from(row, head * size);
  const int kv_head = head - shape.heads;
  if (kv_head >= shape.kv_heads) {
    for (int i = lane_index(); i < size; i += warp_lanes)
      keep(work.kv, facts.slot, kv_head - shape.kv_heads, true, i, load(elements, 0, i));
    return;
  }
  const norm_view norm = kv_head < 0 ? work.query_norm : work.key_norm;
  const float factor = norm.scale == nullptr ? 1 : norm_factor(elements, size, norm);
  const auto normed = [&](int i) {
    return load(elements, 0, i) * (norm.scale == nullptr ? 1 : factor * norm.scale[i]);
  };
  for (int pair = lane_index(); pair < size / 2; pair += warp_lanes) {
    const auto turned = rotated(work, facts, pair, normed(pair), normed(size / 2 + pair));
    store(elements, 0, pair, turned.first);
    store(elements, 0, size / 2 + pair, turned.second);
    if (kv_head >= 0) {
      keep(work.kv, facts.slot, kv_head, false, pair, turned.first);
      keep(work.kv, facts.slot, kv_head, false, size / 2 + pair, turned.second);
    }
  }
}

/// The head after the queries' is the latent vector.
__device__ void take_latent_head(const rotary_work& work, int row, int head) {
  const auto& shape = work.kv.shape;
  const row_facts& facts = work.rows[row];
  const int pairs = (shape.head_size - shape.latent_size) / 2;
  const bool is_query = head < shape.heads;
  const auto tail = is_query ? work.qkv.from(row, (head + 1) * (work.qkv.columns / shape.heads) - 2 * pairs)
                             : work.latent.from(row, shape.latent_size);
  const auto put = [&](int element, float value) {
    if (is_query)
      store(work.absorbed, row, head * shape.head_size + element, value);
    else
      keep(work.kv, facts.slot, 0, false, element, value);
  };
  for (int pair = lane_index(); pair < pairs; pair += warp_lanes) {
    const auto turned = rotated(work, facts, pair, load(tail, 0, work.interleaved ? 2 * pair : pair),
                                load(tail, 0, work.interleaved ? 2 * pair + 1 : pairs + pair));
    put(shape.latent_size + pair, turned.first);
    put(shape.latent_size + pairs + pair, turned.second);
  }
  if (is_query)
    return;
  const float factor = norm_factor(work.latent.from(row), shape.latent_size, work.key_norm);
  for (int i = lane_index(); i < shape.latent_size; i += warp_lanes)
    put(i, load(work.latent, row, i) * factor * work.key_norm.scale[i]);
}

constexpr int heads_to_take(const kv_view& kv) {
  return kv.shape.heads + (kv.shape.latent_size > 0 || kv.data == nullptr ? 1 : 2) * kv.shape.kv_heads;
}

__global__ void rotary_kernel(rotary_work work) {
  const auto row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y) * heads_in_block + warp_index();
  if (head >= heads_to_take(work.kv) || work.rows[row].slot < 0)
    return;
  if (work.kv.shape.latent_size > 0)
    take_latent_head(work, row, head);
  else
    take_head(work, row, head);
}

}  // namespace

void rotate_and_store(launch_queue& queue, int rows, const rotary_work& work) {
  launch(queue, rotary_kernel, dim3(rows, divide_up(heads_to_take(work.kv), heads_in_block)),
         heads_in_block * warp_lanes, 0, work);
}

}  // namespace dynamo::cuda
