#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/index_range.hpp"
#include "kernels/cpu/thread_pool.hpp"
#include "kernels/dtype.hpp"
#include "kernels/nonlinearity.hpp"
#include "kernels/step.hpp"

namespace dynamo::cpu {

/// Floats in two of the widest vectors. Every row and vector has room up to a multiple of this, so that kernels can
/// load and store whole vectors. That room may hold anything.
inline constexpr int padding = 32;

struct float_rows {
  float* data = nullptr;
  std::ptrdiff_t stride = 0;
  int columns = 0;

  float* operator[](std::ptrdiff_t row) const { return data + row * stride; }
};

/// Weights in panels of `2 * lanes` outputs. A panel is stored input by input, so a product reads it once from start to
/// end, and each lane adds up its own output in the order of the inputs. Snapshots hold this arrangement, so a
/// change to it needs a new `matrix_layout`.
///
/// In int8 an element is a quad: the weights of four inputs, each plus 128. A panel ends with its outputs' scales.
struct packed_matrix {
  const std::byte* data = nullptr;
  dtype type = dtype::f32;
  int outputs = 0;  ///< Gates count.
  int inputs = 0;
  bool gated = false;  ///< Then a panel is a vector of gates and a vector of what they gate.
  int lanes = 0;
  nonlinearity finish = nonlinearity::none;

  int panel_width() const { return 2 * lanes; }
  int panels() const { return divide_up(outputs, panel_width()); }
  int quads() const { return divide_up(inputs, 4); }
  std::size_t element_bytes() const { return type == dtype::int8 ? 4 : size_of(type); }
  std::ptrdiff_t panel_elements() const {
    return std::ptrdiff_t{type == dtype::int8 ? quads() + 1 : inputs} * panel_width();
  }

  /// The index of an output's first weight. Its others follow at steps of `panel_width()`.
  std::ptrdiff_t first_element(int output) const {
    const int index = gated ? output % (outputs / 2) : output;
    const int panel = index / (gated ? lanes : panel_width());
    const int vector = gated ? output / (outputs / 2) : index / lanes % 2;
    const int lane = index % lanes;
    // The two vectors of bf16 share 32-bit lanes, from which a shift and a mask make floats.
    return panel * panel_elements() + (type == dtype::bf16 ? 2 * lane + vector : vector * lanes + lane);
  }
};

/// What takes values up to `largest` into the range of int8. Those that are all but zero become so.
inline float int8_factor(float largest) {
  return largest > 1e-30F ? 127 / largest : 0;
}

/// For a product with int8 weights, a row is rounded to 8 bits in groups of inputs. Each takes these floats' room.
struct int8_group {
  static constexpr int inputs = 64;
  static constexpr int quads = inputs / 4;

  /// The quads, and for a unit that multiplies in 16 bits their even inputs and then their odd ones.
  static constexpr int scale = 2 * quads;
  static constexpr int offset = scale + 1;  ///< The integer that takes the weights' 128 out of a sum.
  static constexpr int floats = offset + 1;
};

struct norm_weights {
  const float* scale = nullptr;
  float epsilon = 0;
  const float* shift = nullptr;
};

/// One layer of a KV pool. A block holds, for each head, keys as [element][slot] and then values as [slot][element]:
/// either way the outputs of attention's two products lie along the vector lanes. Latent attention has keys
/// alone, as [slot][element]. In int8, the scales of a head's keys and then of its values follow, by slot.
struct kv_view {
  std::byte* first_block = nullptr;
  std::size_t block_stride = 0;
  dtype type = dtype::f16;
  int block_size = 0;
  attention_shape shape;

  template <class T>
  T* keys(block_id block, int head) const {
    const std::ptrdiff_t scales = sizeof(T) == 1 ? 2 * sizeof(float) * block_size : 0;
    return reinterpret_cast<T*>(first_block + block * block_stride) + (2 * head_elements() + scales) * head;
  }
  template <class T>
  T* values(block_id block, int head) const {
    return keys<T>(block, head) + head_elements();
  }
  float* scales(block_id block, int head) const {
    return reinterpret_cast<float*>(values<std::int8_t>(block, head) + head_elements());
  }
  std::ptrdiff_t head_elements() const { return std::ptrdiff_t{block_size} * shape.head_size; }
};

/// Consecutive tokens of one sequence, few enough for one task.
struct token_tile {
  int first_row = 0;
  int first_output_row = 0;
  int tokens = 0;
  int first_position = 0;
  const block_id* blocks = nullptr;
};

struct rotation {
  float_rows turns;  ///< For each row, the cosines and then the sines of its pairs.
  norm_weights query_norm;
  norm_weights key_norm;
  bool interleaved = false;
};

/// See `backend::rotate_and_store_latent`.
struct latent_rows {
  float_rows queries;
  float_rows latent;
  float_rows absorbed;
};

/// Attention is computed for each run of this many positions, counted from 0, and the parts are merged in order.
inline constexpr int segment_positions = 128;

/// Rows of a product whose sums are held in registers together.
inline constexpr int register_rows = 6;

/// Sizes of attention's scratch memory, in floats.
struct attention_sizes {
  /// No power of two, which would put a column of keys in a few cache sets.
  static constexpr int key_stride = segment_positions + padding / 2;

  explicit attention_sizes(const attention_shape& shape)
      : group{shape.heads / shape.kv_heads},
        tile_tokens{std::clamp(192 / group, 1, 48)},
        padded_head{round_up(shape.head_size, padding)},
        part{padded_head + padding / 2} {}

  std::ptrdiff_t segment() const { return std::ptrdiff_t{key_stride} * padded_head; }
  std::ptrdiff_t tile() const { return std::ptrdiff_t{tile_tokens} * group * part; }
  std::ptrdiff_t per_thread() const {
    return 2 * segment() + 2 * tile() + std::ptrdiff_t{register_rows} * (segment_positions + part);
  }

  int group;  ///< Query heads for each KV head.
  int tile_tokens;
  int padded_head;
  int part;  ///< One query's weighted sum of values, then its highest score and its total weight.
};

struct attention_task {
  std::span<const token_tile> tiles;
  kv_view kv;
  int window = 0;
  float_rows qkv;
  float_rows out;
  float_rows thread_scratch;  ///< A row of `attention_sizes::per_thread()` for each thread.
  std::span<float> shared_scratch;
};

/// A tower's tasks rearrange their right-hand side before they start, so they take many rows to pay for that.
inline constexpr int most_rounded_rows = round_up(1024, register_rows);

/// How many of `rows` a task takes, if each block of them makes `columns` tasks. No result depends on it.
constexpr int rows_per_block(int rows, int columns, int threads) {
  const int blocks = threads == 1 ? 1 : divide_up(6 * threads, columns);
  return std::clamp(round_up(divide_up(rows, blocks), register_rows), 8 * register_rows, most_rounded_rows);
}

/// The outputs of one task of a product in bf16.
inline constexpr int rounded_strip_width = 2 * padding;

/// A product on AMX takes rows, and pairs of inputs, in multiples of these.
inline constexpr int amx_rows = 32;
inline constexpr int amx_pairs = 16;

/// The weights of one of its tasks fill about a third of the second-level cache.
inline constexpr int amx_strip_floats = 192 << 10;

/// Each float here holds two bf16.
struct rounding_scratch {
  float_rows rows;    ///< Up to `most_rounded_rows` of the widest input.
  float_rows strips;  ///< For each thread, `rounded_strip_width` times that width, and `amx_strip_floats` at least.
};

/// Consecutive patches of one grid, at most `most_rounded_rows`.
struct query_block {
  int first_row = 0;
  int rows = 0;
  int first_grid_row = 0;
  int grid_rows = 0;
};

/// Sizes of the scratch memory of attention within grids, in floats.
struct grid_sizes {
  /// Keys are taken this many at a time, counted from their grid's start.
  static constexpr int segment_keys = 256;
  static constexpr int score_stride = segment_keys + padding / 2;

  explicit grid_sizes(int head_size) : padded_head{round_up(head_size, padding)}, state{padded_head + padding} {}

  int per_thread() const {
    return 2 * segment_keys * padded_head + most_rounded_rows * (padded_head + state) +
           amx_rows * (score_stride + padded_head);
  }

  int padded_head;
  int state;  ///< One query's weighted sum of values, then a vector each of its total weight and its highest score.
};

struct grid_task {
  std::span<const query_block> blocks;
  int heads = 0;
  int head_size = 0;
  float_rows qkv;
  float_rows out;
  float_rows thread_scratch;  ///< A row of `grid_sizes::per_thread()` for each thread.
};

/// Each array has room for the padded vocabulary.
struct sampler_scratch {
  float* logits = nullptr;
  float* weights = nullptr;
  token_id* candidates = nullptr;
};

/// A tower's products with factors in bf16.
struct bf16_kernels {
  std::string_view name;
  void (*linear)(thread_pool& pool, int rows, float_rows in, const packed_matrix& weights, const float* bias,
                 float_rows out, const rounding_scratch& scratch) = nullptr;
  void (*attend_in_grids)(thread_pool& pool, const grid_task& task) = nullptr;
  bool beats_float32 = true;
};

/// Products with int8 weights. Their integer sums are exact, so the units of one instruction set give the same bits.
struct int8_kernel {
  std::string_view name;
  /// `scratch` has the `int8_group`s of each row.
  void (*linear)(thread_pool& pool, int rows, float_rows in, const packed_matrix& weights, const float* bias,
                 float_rows out, float_rows scratch) = nullptr;
};

/// The kernels as compiled for one instruction set.
struct simd_kernels {
  std::string_view name;
  int lanes = 0;

  void (*linear)(thread_pool& pool, int rows, float_rows in, const packed_matrix& weights, const float* bias,
                 float_rows out) = nullptr;
  int8_kernel plain_int8;
  int8_kernel dot_int8;  ///< With an instruction for dot products of bytes. Empty if this CPU has none.
  /// in += addend, unless that is null; out = norm(in). `out` may be either.
  void (*normalize)(float* in, const float* addend, int count, norm_weights norm, float* out) = nullptr;
  /// sum += factor * addend.
  void (*add_scaled)(const float* addend, float factor, int count, float* sum) = nullptr;
  void (*rotate_and_store)(const token_tile& tile, float_rows qkv, const rotation& rotary, const kv_view& kv) = nullptr;
  void (*rotate_and_store_latent)(const token_tile& tile, const latent_rows& rows, const rotation& rotary,
                                  const kv_view& kv) = nullptr;
  void (*attend)(thread_pool& pool, const attention_task& task) = nullptr;
  sample_result (*sample)(std::span<const float> logits, const sample_request& request, const step_inputs& step,
                          const sampler_scratch& scratch) = nullptr;
  void (*rotate_heads)(float* first, int heads, int size, const float* turns) = nullptr;
  void (*attend_in_grids)(thread_pool& pool, const grid_task& task) = nullptr;
};

/// Takes a matrix of any dtype.
struct multiplier {
  void operator()(thread_pool& pool, int rows, float_rows in, const packed_matrix& weights, const float* bias,
                  float_rows out) const {
    if (weights.type == dtype::int8)
      int8.linear(pool, rows, in, weights, bias, out, rounded);
    else
      linear(pool, rows, in, weights, bias, out);
  }

  decltype(simd_kernels::linear) linear = nullptr;
  int8_kernel int8;
  float_rows rounded;
};

/// Those that this CPU can run, best first. Never empty.
std::vector<simd_kernels> supported_kernels();

/// Likewise, but there may be none. They go with the best of `supported_kernels`.
std::vector<bf16_kernels> supported_bf16_kernels();

}  // namespace dynamo::cpu
