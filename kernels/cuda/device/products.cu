// Products on tensor cores, for what cuBLASLt has no call for: tiles that are known only on the device, a head of the
// columns for each matrix, and f8 weights with bf16 inputs.
//
// A block multiplies a tile of rows by 128 rows of weights, 32 for each warp, in slabs of 64 columns. The order of a
// sum's terms is free, so lane l takes the columns from 16 (l % 4) on of both factors, which are whole vectors.
#include "kernels/cuda/device/common.cuh"
#include "kernels/matrix_packer.hpp"

namespace dynamo::cuda {
namespace {

constexpr int product_threads = 128;
constexpr int block_weights = 128;
constexpr int slab_columns = 64;
constexpr int chunk_bytes = 16;

/// In the place of a bf16's bits, those of an f8 make a number that is too small by 2^120.
__device__ std::uint32_t widen_f8_pair(std::uint32_t bytes) {
  const std::uint32_t apart = (bytes & 0xFFU) << 8U | (bytes & 0xFF00U) << 16U;
  return multiply_bf16_pairs((apart & 0x80008000U) | (apart & 0x7F007F00U) >> 4U, 0x7B807B80U);
}

template <int TileRows, bool IsF8>
class product_block {
public:
  static constexpr int weight_width = IsF8 ? 1 : 2;
  static constexpr int stages = TileRows == tall_tile_rows ? 3 : 8 - 2 * weight_width;  // About 64 KiB.
  static constexpr int input_bytes = TileRows * slab_columns * 2;
  static constexpr int stage_bytes = input_bytes + block_weights * slab_columns * weight_width;

  __device__ product_block(const product_work& work, product_tile tile, int head)
      : work_{work},
        tile_{tile},
        in_{work.in.from(0, head * (work.in.columns / work.weights.stack))},
        out_{work.out.from(0, head * (work.out.columns / work.weights.stack))} {}

  __device__ void run() {
    const int slabs = divide_up(work_.weights.columns, slab_columns);
    for (int slab = 0; slab < stages - 1; ++slab)
      fetch(slab, slabs);
    for (int slab = 0; slab < slabs; ++slab) {
      await_copies<stages - 2>();
      sync_block();
      fetch(slab + stages - 1, slabs);
      accumulate(slab);
    }
    write();
  }

private:
  static constexpr int row_tiles = TileRows / 16;

  /// In a gated matrix, each warp has 16 gates and the 16 rows that they gate.
  __device__ int output_at(int place) const {
    return work_.weights.gated ? static_cast<int>(blockIdx.y) * (block_weights / 2) + place / 32 * 16 + place % 16
                               : static_cast<int>(blockIdx.y) * block_weights + place;
  }

  /// -1 past the end.
  __device__ int weight_row_at(int place) const {
    const int outputs = work_.weights.outputs();
    if (output_at(place) >= outputs)
      return -1;
    return output_at(place) + (work_.weights.gated && place % 32 >= 16 ? outputs : 0);
  }

  /// Neighbouring rows of bf16 swap their chunks in pairs, so that the lanes that read together hit different banks.
  template <int Width>
  static __device__ std::byte* chunk_at(std::byte* slab, int row, int chunk) {
    return slab + row * slab_columns * Width + (Width == 2 ? chunk ^ (row & 1) : chunk) * chunk_bytes;
  }

  static __device__ std::byte* stage_of(int slab) { return shared_memory() + slab % stages * stage_bytes; }

  __device__ void fetch(int slab, int slabs) const {
    if (slab < slabs) {
      fetch_inputs(slab);
      fetch_weights(slab);
    }
    close_copies();
  }

  __device__ void fetch_inputs(int slab) const {
    for (int index = thread_index(); index < TileRows * 8; index += product_threads) {
      const int row = index / 8;
      const int column = slab * slab_columns + index % 8 * 8;
      const int count = row < tile_.rows ? lesser(greater(work_.weights.columns - column, 0), 8) : 0;
      const std::byte* from = work_.weights.data;  // Any good address will do for no bytes.
      if (count > 0)
        from = in_.at(work_.input_rows == nullptr ? tile_.first_row + row : work_.input_rows[tile_.first_row + row],
                      column);
      std::byte* to = chunk_at<2>(stage_of(slab), row, index % 8);
      if (reinterpret_cast<std::uintptr_t>(from) % chunk_bytes == 0) {
        copy_later(to, from, 2 * count);
        continue;
      }
      for (int i = 0; i < 8; ++i)
        reinterpret_cast<std::uint16_t*>(to)[i] = i < count ? reinterpret_cast<const std::uint16_t*>(from)[i] : 0;
    }
  }

  __device__ void fetch_weights(int slab) const {
    constexpr int chunks = slab_columns * weight_width / chunk_bytes;
    const auto& weights = work_.weights;
#pragma unroll 4
    for (int index = thread_index(); index < block_weights * chunks; index += product_threads) {
      const int row = weight_row_at(index / chunks);
      const int column = slab * slab_columns + index % chunks * (chunk_bytes / weight_width);
      const bool exists = row >= 0 && column < weights.stride;
      const std::size_t element =
          exists ? (std::size_t(tile_.matrix) * weights.rows + row) * weights.stride + column : 0;
      copy_later(chunk_at<weight_width>(stage_of(slab) + input_bytes, index / chunks, index % chunks),
                 weights.data + element * weight_width, exists ? chunk_bytes : 0);
    }
  }

  /// This lane's 16 columns of a row, as pairs of bf16.
  template <int Width>
  static __device__ void read_row(std::byte* slab, int row, std::uint32_t (&pairs)[8]) {
#pragma unroll
    for (int chunk = 0; chunk < Width; ++chunk) {
      const auto words =
          *reinterpret_cast<const four_words*>(chunk_at<Width>(slab, row, lane_index() % 4 * Width + chunk));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (Width == 2) {
          pairs[4 * chunk + i] = words.at[i];
        } else {
          pairs[2 * i] = widen_f8_pair(words.at[i]);
          pairs[2 * i + 1] = widen_f8_pair(words.at[i] >> 16U);
        }
      }
    }
  }

  __device__ float scale_of(int place, int slab) const {
    const auto& weights = work_.weights;
    const int square_row =
        tile_.matrix * divide_up(weights.rows, scale_block) + greater(weight_row_at(place), 0) / scale_block;
    return weights.scales[square_row * weights.scale_stride + slab * slab_columns / scale_block];
  }

  __device__ void accumulate(int slab) {
    const int first_place = warp_index() * 32;
    if (weight_row_at(first_place) < 0)
      return;
    std::uint32_t weights[4][8];
    float scales[4] = {};
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      read_row<weight_width>(stage_of(slab) + input_bytes, first_place + 8 * n + lane_index() / 4, weights[n]);
      if constexpr (IsF8)
        scales[n] = scale_of(first_place + 8 * n, slab);
    }
#pragma unroll
    for (int m = 0; m < row_tiles; ++m) {
      if (16 * m >= tile_.rows)
        break;
      std::uint32_t upper[8];
      std::uint32_t lower[8];
      read_row<2>(stage_of(slab), 16 * m + lane_index() / 4, upper);
      read_row<2>(stage_of(slab), 16 * m + 8 + lane_index() / 4, lower);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        float unscaled[4] = {};
#pragma unroll
        for (int k = 0; k < 8; k += 2)
          multiply_add<true>(IsF8 ? unscaled : sums_[m][n], {upper[k], lower[k], upper[k + 1], lower[k + 1]},
                             weights[n][k], weights[n][k + 1]);
#pragma unroll
        for (int i = 0; IsF8 && i < 4; ++i)
          sums_[m][n][i] += scales[n] * unscaled[i];
      }
    }
  }

  __device__ void write() const {
    const auto& weights = work_.weights;
    const auto bias_of = [&](int row) { return work_.bias == nullptr ? 0 : work_.bias[row]; };
#pragma unroll
    for (int m = 0; m < row_tiles; ++m) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = 16 * m + i / 2 * 8 + lane_index() / 4;
          const int output = output_at(warp_index() * 32 + 8 * n + lane_index() % 4 * 2 + i % 2);
          if (row >= tile_.rows || output >= weights.outputs() || (weights.gated && n >= 2))
            continue;
          const float y = sums_[m][n][i] + bias_of(output);
          store(out_, tile_.first_row + row, output,
                weights.gated ? gate(y, sums_[m][n ^ 2][i] + bias_of(weights.outputs() + output)) : y);
        }
      }
    }
  }

  const product_work& work_;
  product_tile tile_;
  rows_view in_;
  rows_view out_;
  float sums_[row_tiles][4][4] = {};
};

template <int TileRows, bool IsF8>
__global__ void __launch_bounds__(product_threads, 2) product_kernel(product_work work) {
  const auto head = static_cast<int>(blockIdx.z);
  const int first_row = static_cast<int>(blockIdx.x) * TileRows;
  const auto tile = work.tiles == nullptr ? product_tile{head, first_row, lesser(work.rows - first_row, TileRows)}
                                          : work.tiles[blockIdx.x];
  if (tile.rows > 0)
    product_block<TileRows, IsF8>{work, tile, head}.run();
}

template <int TileRows, bool IsF8>
void launch_product(launch_queue& queue, int tiles, const product_work& work) {
  const dim3 blocks(tiles, divide_up(work.weights.outputs(), work.weights.gated ? block_weights / 2 : block_weights),
                    work.tiles == nullptr ? work.weights.stack : 1);
  launch(queue, product_kernel<TileRows, IsF8>, blocks, product_threads,
         product_block<TileRows, IsF8>::stages * product_block<TileRows, IsF8>::stage_bytes, work);
}

/// A thread for each 8 columns.
__global__ void widen_kernel(widen_work work) {
  const auto& weights = work.weights;
  const auto row = static_cast<int>(blockIdx.x);
  const int column = 8 * (static_cast<int>(blockIdx.y) * product_threads + thread_index());
  if (column >= weights.columns)
    return;
  const float scale = weights.scales[row / scale_block * weights.scale_stride + column / scale_block];
  const auto narrow = *reinterpret_cast<const two_words*>(weights.data + std::size_t(row) * weights.stride + column);
  four_words wide{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t pair = widen_f8_pair(narrow.at[i / 2] >> i % 2 * 16);
    wide.at[i] = bf16_pair(scale * first_of_bf16_pair(pair), scale * second_of_bf16_pair(pair));
  }
  *reinterpret_cast<four_words*>(work.out.at(row, column)) = wide;
}

}  // namespace

void widen(launch_queue& queue, const widen_work& work) {
  const int eights = divide_up(work.weights.columns, 8);
  launch(queue, widen_kernel, dim3(work.weights.rows, divide_up(eights, product_threads)),
         threads_for(eights, product_threads), 0, work);
}

void multiply(launch_queue& queue, int tiles, int tile_rows, const product_work& work) {
  const bool is_f8 = work.weights.scales != nullptr;
  if (tile_rows == short_tile_rows)
    (is_f8 ? launch_product<short_tile_rows, true> : launch_product<short_tile_rows, false>)(queue, tiles, work);
  else
    (is_f8 ? launch_product<tall_tile_rows, true> : launch_product<tall_tile_rows, false>)(queue, tiles, work);
  if (work.weights.finish != nonlinearity::none)
    finish_product(queue, work.rows, {work.out, work.out, nullptr, false, work.weights.finish});
}

}  // namespace dynamo::cuda
