// Kernels that pass over rows once.
#include "kernels/cuda/device/common.cuh"
#include "kernels/matrix_packer.hpp"

namespace dynamo::cuda {
namespace {

constexpr int row_threads = 256;
constexpr float largest_f8 = 448;

/// A block for each row and each run of columns.
dim3 blocks_over(int rows, int columns) {
  return {static_cast<unsigned>(rows), static_cast<unsigned>(divide_up(columns, row_threads))};
}

__device__ int own_row() {
  return static_cast<int>(blockIdx.x);
}

__device__ int own_column() {
  return static_cast<int>(blockIdx.y) * row_threads + thread_index();
}

__global__ void embed_kernel(embed_work work) {
  const int column = own_column();
  if (column >= work.out.columns)
    return;
  const rows_view table{const_cast<std::byte*>(work.table.data), work.table.stride};
  float value = 0;
  if (work.blends == nullptr) {
    const token_id token = work.rows[own_row()].token;
    value = load(table, token < 0 ? work.drawn[~token] : token, column);
  } else {
    const row_blend& blend = work.blends[own_row()];
    for (std::size_t tap = 0; tap < blend.rows.size(); ++tap)
      value += blend.weights[tap] * load(table, blend.rows[tap], column);
  }
  store(work.out, own_row(), column, value);
}

__global__ void copy_kernel(copy_work work) {
  const int row = own_row();
  const int column = own_column();
  if (column >= work.columns)
    return;
  const int to_row = work.to_rows == nullptr ? row / work.side_by_side : work.to_rows[row];
  const int to_column = row % work.side_by_side * work.columns + column;
  const float value = load(work.from, work.from_rows == nullptr ? row : work.from_rows[row], column);
  store(work.to, to_row, to_column, work.adds ? value + load(work.to, to_row, to_column) : value);
}

/// Each thread comes back to its own columns alone, so the passes need no barrier for the rows.
__global__ void __launch_bounds__(1024) norm_kernel(norm_work work) {
  const int row = own_row();
  const int columns = work.in.columns;
  const int first = 4 * thread_index();
  const int step = 4 * thread_count();
  float sum = 0;
  float squares = 0;
  for (int column = first; column < columns; column += step) {
    auto x = load_four(work.in, row, column);
    if (work.adds) {
      const auto addend = load_four(work.out, row, column);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        x.at[i] += addend.at[i];
      store_four(work.in, row, column, x);
    }
#pragma unroll
    for (const float value : x.at) {
      sum += value;
      squares += value * value;
    }
  }
  float mean = 0;
  if (work.norm.shift != nullptr) {
    mean = join_block(sum, summing{}) / static_cast<float>(columns);
    squares = 0;
    for (int column = first; column < columns; column += step) {
      const auto x = load_four(work.in, row, column);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        squares += column + i < columns ? (x.at[i] - mean) * (x.at[i] - mean) : 0;
    }
  }
  const float factor = 1 / sqrtf(join_block(squares, summing{}) / static_cast<float>(columns) + work.norm.epsilon);
  for (int column = first; column < columns; column += step) {
    auto x = load_four(work.in, row, column);
    const auto scale = *reinterpret_cast<const four_floats*>(work.norm.scale + column);
    const auto shift =
        work.norm.shift == nullptr ? four_floats{} : *reinterpret_cast<const four_floats*>(work.norm.shift + column);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      x.at[i] = (x.at[i] - mean) * factor * scale.at[i] + shift.at[i];
    store_four(work.out, row, column, x);
  }
}

__global__ void finish_kernel(finish_work work) {
  const int column = 4 * own_column();
  const int outputs = work.out.columns;
  if (column >= outputs)
    return;
  const auto biased = [&](int start) {
    four_floats y = start % 4 == 0 ? load_four(work.in, own_row(), start) : four_floats{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (start % 4 != 0 && column + i < outputs)
        y.at[i] = load(work.in, own_row(), start + i);
      if (work.bias != nullptr && column + i < outputs)
        y.at[i] += work.bias[start + i];
    }
    return y;
  };
  auto y = biased(column);
  const auto up = work.gated ? biased(outputs + column) : four_floats{};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    y.at[i] = work.gated ? gate(y.at[i], up.at[i]) : finished(work.finish, y.at[i]);
  store_four(work.out, own_row(), column, y);
}

/// By way of an f16 whose exponent is lower by 8, of which an f8 is the leading bits.
__device__ std::uint32_t f8_of(float value) {
  const std::uint32_t half = f16_pair(clamped(value, largest_f8) / 256, 0);
  const std::uint32_t magnitude = half & 0x7FFFU;
  return (half >> 8U & 0x80U) | (magnitude + 0x3FU + (magnitude >> 7U & 1U)) >> 7U;
}

/// A warp for each run of 128 columns.
__global__ void quantize_kernel(quantize_work work) {
  const int row = own_row();
  const int column = 4 * own_column();
  if (column >= work.in.columns)
    return;
  const auto x = row < work.rows ? load_four(work.in, row, column) : four_floats{};
  float largest = 1e-20F;
#pragma unroll
  for (const float value : x.at)
    largest = greater(largest, fabsf(value));
  const float scale = join_lanes(largest, maximizing{}) / largest_f8;
  std::uint32_t bytes = 0;
#pragma unroll
  for (unsigned i = 0; i < 4; ++i)
    bytes |= f8_of(x.at[i] / scale) << 8 * i;
  *reinterpret_cast<std::uint32_t*>(work.out + std::size_t(row) * work.in.columns + column) = bytes;
  if (lane_index() == 0)
    work.scales[column / scale_block * work.padded_rows + row] = scale;
}

}  // namespace

void embed(launch_queue& queue, int rows, const embed_work& work) {
  launch(queue, embed_kernel, blocks_over(rows, work.out.columns), threads_for(work.out.columns, row_threads), 0, work);
}

void copy_rows(launch_queue& queue, int rows, const copy_work& work) {
  launch(queue, copy_kernel, blocks_over(rows, work.columns), threads_for(work.columns, row_threads), 0, work);
}

void normalize(launch_queue& queue, int rows, const norm_work& work) {
  launch(queue, norm_kernel, dim3(rows), threads_for(divide_up(work.in.columns, 8), 1024), join_bytes, work);
}

void finish_product(launch_queue& queue, int rows, const finish_work& work) {
  const int fours = divide_up(work.out.columns, 4);
  launch(queue, finish_kernel, blocks_over(rows, fours), threads_for(fours, row_threads), 0, work);
}

void quantize(launch_queue& queue, const quantize_work& work) {
  const int fours = work.in.columns / 4;
  launch(queue, quantize_kernel, blocks_over(work.padded_rows, fours), threads_for(fours, row_threads), 0, work);
}

}  // namespace dynamo::cuda
