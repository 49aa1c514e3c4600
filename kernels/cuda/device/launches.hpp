/// The kernels, as the host sees them. Pointers are to memory that the device can reach. With no work, none launches.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.hpp"
#include "kernels/expert_choice.hpp"
#include "kernels/nonlinearity.hpp"
#include "kernels/step.hpp"

namespace dynamo::cuda {

/// Keeps the first launch's error.
struct launch_queue {
  cudaStream_t stream = nullptr;
  cudaError_t error = cudaSuccess;
};

/// Rows of bf16, or of floats. Those of `activations` start on 16 bytes, and are padded with zeros to the next.
struct rows_view {
  std::byte* data = nullptr;
  int stride = 0;  ///< In elements.
  int columns = 0;
  bool is_full = false;

  constexpr std::size_t width() const { return is_full ? sizeof(float) : sizeof(std::uint16_t); }
  constexpr std::byte* at(int row, int column = 0) const {
    return data + (std::size_t(row) * stride + column) * width();
  }
  constexpr rows_view from(int row, int column = 0) const {
    return {at(row, column), stride, columns - column, is_full};
  }
};

/// A stack of matrices with a row for each output, in bf16 or f8. Rows are padded with zeros to 16 bytes.
struct matrix_view {
  const std::byte* data = nullptr;
  const float* scales = nullptr;  ///< For f8 alone.
  int rows = 0;
  int columns = 0;
  int stride = 0;        ///< In elements.
  int scale_stride = 0;  ///< Of a row of squares.
  int stack = 1;
  bool gated = false;
  nonlinearity finish = nonlinearity::none;

  constexpr int outputs() const { return gated ? rows / 2 : rows; }
};

struct norm_view {
  const float* scale = nullptr;
  const float* shift = nullptr;
  float epsilon = 0;
};

/// One layer. A block of it is, for each head, the keys of its slots and then their values.
struct kv_view {
  std::byte* data = nullptr;
  std::size_t block_stride = 0;
  int block_shift = 0;  ///< The logarithm of the block size.
  bool is_full = false;
  attention_shape shape;
};

struct row_facts {
  token_id token = 0;
  int positions[3] = {};  ///< Time, height and width.
  int slot = -1;          ///< Its block times the block size, plus its place there. -1 for a row that only pads a step.
};

// rows.cu

struct embed_work {
  matrix_view table;
  const row_facts* rows;
  const token_id* drawn;
  const row_blend* blends;  ///< If not null, they take the place of the tokens.
  rows_view out;
};
void embed(launch_queue& queue, int rows, const embed_work& work);

/// Row r goes, or is added, to row `to_rows[r]`, from row `from_rows[r]`. Without a list, that is r.
struct copy_work {
  rows_view from;
  rows_view to;
  int columns;
  const int* from_rows = nullptr;
  const int* to_rows = nullptr;
  int side_by_side = 1;  ///< That many rows make one of the target.
  bool adds = false;
};
void copy_rows(launch_queue& queue, int rows, const copy_work& work);

/// With `adds`, `out` is first added to `in`.
struct norm_work {
  rows_view in;
  rows_view out;
  norm_view norm;
  bool adds = false;
};
void normalize(launch_queue& queue, int rows, const norm_work& work);

/// The bias, the gate and the nonlinearity of a product that has been made without them.
struct finish_work {
  rows_view in;
  rows_view out;
  const float* bias;
  bool gated;
  nonlinearity finish;
};
void finish_product(launch_queue& queue, int rows, const finish_work& work);

/// Into f8, with a scale for each 128 columns: those of one such run lie together, `padded_rows` of them.
struct quantize_work {
  rows_view in;
  int rows;
  int padded_rows;
  std::uint8_t* out;
  float* scales;
};
void quantize(launch_queue& queue, const quantize_work& work);

// products.cu

/// One f8 matrix, times its scales, into bf16.
struct widen_work {
  matrix_view weights;
  rows_view out;
};
void widen(launch_queue& queue, const widen_work& work);

/// Rows that one matrix of a stack multiplies.
struct product_tile {
  int matrix = 0;
  int first_row = 0;
  int rows = 0;
};

inline constexpr int short_tile_rows = 16;
inline constexpr int tall_tile_rows = 64;

/// Without `tiles`, each matrix of the stack takes all the rows, and its own head of the columns.
struct product_work {
  rows_view in;
  matrix_view weights;
  const float* bias = nullptr;
  rows_view out;
  int rows = 0;
  const product_tile* tiles = nullptr;
  const int* input_rows = nullptr;  ///< For each row of the output.
};
void multiply(launch_queue& queue, int tiles, int tile_rows, const product_work& work);

// experts.cu

struct route_work {
  rows_view logits;
  expert_choice rule;
  const float* bias;
  const row_facts* padding;  ///< If not null, rows that only pad the step get no experts.
  chosen_expert* chosen;
};
void route(launch_queue& queue, int rows, const route_work& work);

/// Gives each choice of one of these experts a place, so that those of one expert lie together, and covers the places
/// with tiles. Tiles that are left over get no rows.
struct sort_work {
  const chosen_expert* chosen;
  int choices;
  int active;
  int first_expert;
  int experts;
  int tile_rows;
  int tile_count;
  int* places;  ///< For each choice, or -1.
  int* rows_at_places;
  product_tile* tiles;
};
void sort_choices(launch_queue& queue, const sort_work& work);

struct combine_work {
  const chosen_expert* chosen;
  const int* places;
  int active;
  rows_view outputs;
  rows_view out;
};
void combine_experts(launch_queue& queue, int rows, const combine_work& work);

// rotary.cu

/// As `backend::rotate_and_store`, or with a latent pool as `rotate_and_store_latent`, where `qkv` is the queries.
/// Without frequencies nothing turns.
struct rotary_work {
  rows_view qkv;
  const row_facts* rows;
  const float* frequencies;
  const float* axes;
  float amplitude;
  norm_view query_norm;
  norm_view key_norm;
  kv_view kv;  ///< Without data, nothing is stored.
  rows_view latent;
  rows_view absorbed;
  bool interleaved = false;
};
void rotate_and_store(launch_queue& queue, int rows, const rotary_work& work);

// plain_attention.cu and tensor_attention.cu

/// Some queries of one run, for each KV head. Query q is head q % sharing of that KV head, of the run's row q /
/// sharing.
struct query_tile {
  int first_row = 0;
  int first_output_row = 0;
  int first_position = 0;
  int first_block = 0;
  int first_query = 0;
  int queries = 0;
  int seen_by_all = 0;  ///< If not 0, every row sees this many positions, and not only those up to its own.

  /// The positions are divided among `splits` copies of the tile. If those are several, each leaves a part to merge.
  int split = 0;
  int splits = 1;
  int first_part = 0;
};

inline constexpr int most_splits = 128;

/// Splits start a multiple of this after the first position.
inline constexpr int split_positions = 64;

struct attention_work {
  rows_view qkv;
  rows_view out;
  kv_view kv;
  const block_id* blocks;
  const query_tile* tiles;
  int tile_queries;
  int window;
  float scale;
  float* parts;  ///< For each part, KV head and query: its values, its highest score, and its total weight.
};
void attend_plainly(launch_queue& queue, int tiles, const attention_work& work);
void merge_splits(launch_queue& queue, int tiles, const attention_work& work);

inline constexpr int narrow_tile_queries = 16;

/// The other size of tile that tensor cores take for that pool. 0 if they cannot work on it.
int wide_tile_queries(const attention_shape& shape, bool is_full);
void attend_on_tensor_cores(launch_queue& queue, int tiles, const attention_work& work);

// sampler.cu

/// A request whose row is negative only pads the step.
struct sample_work {
  rows_view logits;
  const sample_request* requests;
  const logit_edit* edits;
  const std::uint32_t* masks;
  float* scratch;  ///< As large as the logits.
  sample_result* results;
  token_id* drawn;
};
void sample(launch_queue& queue, int rows, const sample_work& work);

// copies.cu

struct copy_piece {
  const std::byte* from;
  std::byte* to;
  std::size_t bytes;
};

/// Gathers and scatters: each piece is one block's work.
void copy_pieces(launch_queue& queue, const copy_piece* pieces, int count);

}  // namespace dynamo::cuda
