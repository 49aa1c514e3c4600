/// What several kernels do alike.
#pragma once

#include <cmath>

#include "base/index_range.hpp"
#include "kernels/cuda/device/intrinsics.cuh"
#include "kernels/cuda/device/launches.hpp"

namespace dynamo::cuda {

inline constexpr int warp_lanes = 32;
inline constexpr float log2_e = 1.44269504F;

template <class Work>
void launch(launch_queue& queue, void (*kernel)(Work), dim3 blocks, int threads, std::size_t shared_bytes,
            const Work& work) {
  if (queue.error == cudaSuccess && blocks.x > 0 && blocks.y > 0 && blocks.z > 0)
    queue.error = launch_kernel(kernel, blocks, threads, shared_bytes, queue.stream, work);
}

/// Enough whole warps for that many items, up to `most`.
constexpr int threads_for(int items, int most) {
  return items >= most ? most : round_up(items, warp_lanes);
}

__device__ inline int thread_index() {
  return static_cast<int>(threadIdx.x);
}

__device__ inline int thread_count() {
  return static_cast<int>(blockDim.x);
}

__device__ inline int lane_index() {
  return thread_index() % warp_lanes;
}

__device__ inline int warp_index() {
  return thread_index() / warp_lanes;
}

template <class T>
__device__ T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
__device__ T greater(T a, T b) {
  return a < b ? b : a;
}

struct summing {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct maximizing {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return greater(a, b);
  }
};

/// Over runs of `Lanes` lanes. Each gets the result.
template <int Lanes = warp_lanes, class T, class Join>
__device__ T join_lanes(T value, Join join) {
#pragma unroll
  for (int mask = Lanes / 2; mask > 0; mask /= 2)
    value = join(value, from_lane_xor(value, mask));
  return value;
}

/// What `join_block` takes from the start of shared memory.
inline constexpr std::size_t join_bytes = warp_lanes * sizeof(std::uint64_t);

/// Each thread gets the result. Zero must change nothing in a join.
template <class T, class Join>
__device__ T join_block(T value, Join join) {
  auto* of_warps = reinterpret_cast<T*>(shared_memory());
  value = join_lanes(value, join);
  sync_block();
  if (lane_index() == 0)
    of_warps[warp_index()] = value;
  sync_block();
  return join_lanes(lane_index() < thread_count() / warp_lanes ? of_warps[lane_index()] : T{}, join);
}

/// Orders by value, which is not NaN, and then by lower index, which is below 2^22. Never 0.
inline constexpr unsigned index_bits = 22;
inline constexpr std::uint32_t index_mask = (1U << index_bits) - 1;

__device__ inline std::uint64_t rank_key(float value, int index) {
  const std::uint32_t bits = bits_of(value + 0.0F);  // Minus zero becomes zero.
  const std::uint32_t ordered = (bits >> 31U) != 0 ? ~bits : bits | 0x80000000U;
  return std::uint64_t{ordered} << index_bits | (index_mask - index);
}

__device__ inline int index_of_key(std::uint64_t key) {
  return static_cast<int>(index_mask - (key & index_mask));
}

__device__ inline float first_of_bf16_pair(std::uint32_t pair) {
  return float_of(pair << 16U);
}

__device__ inline float second_of_bf16_pair(std::uint32_t pair) {
  return float_of(pair & 0xFFFF0000U);
}

__device__ inline float load(const rows_view& rows, int row, int column) {
  const std::byte* place = rows.at(row, column);
  return rows.is_full ? *reinterpret_cast<const float*>(place)
                      : first_of_bf16_pair(*reinterpret_cast<const std::uint16_t*>(place));
}

__device__ inline void store(const rows_view& rows, int row, int column, float value) {
  std::byte* place = rows.at(row, column);
  if (rows.is_full)
    *reinterpret_cast<float*>(place) = value;
  else
    *reinterpret_cast<std::uint16_t*>(place) = static_cast<std::uint16_t>(bf16_pair(value, 0));
}

struct alignas(16) four_floats {
  float at[4];
};

struct alignas(8) two_words {
  std::uint32_t at[2];
};

struct alignas(16) four_words {
  std::uint32_t at[4];
};

/// These two are for a column of padded rows that is a multiple of 4. The padding stays zero.
__device__ inline four_floats load_four(const rows_view& rows, int row, int column) {
  if (rows.is_full)
    return *reinterpret_cast<const four_floats*>(rows.at(row, column));
  const auto pairs = *reinterpret_cast<const two_words*>(rows.at(row, column));
  return {{first_of_bf16_pair(pairs.at[0]), second_of_bf16_pair(pairs.at[0]), first_of_bf16_pair(pairs.at[1]),
           second_of_bf16_pair(pairs.at[1])}};
}

__device__ inline void store_four(const rows_view& rows, int row, int column, four_floats values) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    values.at[i] = column + i < rows.columns ? values.at[i] : 0;
  if (rows.is_full)
    *reinterpret_cast<four_floats*>(rows.at(row, column)) = values;
  else
    *reinterpret_cast<two_words*>(rows.at(row, column)) = {
        {bf16_pair(values.at[0], values.at[1]), bf16_pair(values.at[2], values.at[3])}};
}

/// NaN becomes 0.
__device__ inline float clamped(float value, float largest) {
  return std::isnan(value) ? 0 : lesser(greater(value, -largest), largest);
}

__device__ inline float gate(float by, float value) {
  return by / (1 + quick_exp2(-log2_e * by)) * value;
}

__device__ inline float finished(nonlinearity kind, float y) {
  if (kind == nonlinearity::gelu_tanh)  // As (1 + tanh u) / 2 is the sigmoid of 2u.
    return y / (1 + quick_exp2(-log2_e * 1.59576912F * (y + 0.044715F * y * y * y)));
  return kind == nonlinearity::gelu_erf ? y * (1 + erff(y * 0.70710678F)) / 2 : y;
}

/// The first byte of a slot's key, or of its value.
__device__ inline std::byte* find_entry(const kv_view& kv, block_id block, int place, int head, bool is_value) {
  const int plane = kv.shape.latent_size > 0 ? 0 : 2 * head + (is_value ? 1 : 0);
  return kv.data + block * kv.block_stride +
         std::size_t((plane << kv.block_shift) + place) * kv.shape.head_size * (kv.is_full ? 4 : 2);
}

}  // namespace dynamo::cuda
