#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>

#include "base/types.hpp"
#include "kernels/dtype.hpp"
#include "kernels/sampling.hpp"

namespace dynamo {

/// Rows of a step that are consecutive tokens of one sequence.
struct token_run {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t first_position = 0;  ///< Where its first token goes in the sequence's KV.
  std::int32_t first_block = 0;     ///< Start of the sequence's table in `step_inputs::block_tables`.
};

/// All that differs from one step to the next, in host memory.
struct step_inputs {
  std::span<const token_id> tokens;  ///< One that is negative is `~i`, for what sample i of the step before drew.
  std::span<const std::int32_t> positions;  ///< For the rotary embedding.
  std::span<const token_run> runs;          ///< They cover the rows, in order.
  std::span<const block_id> block_tables;
  std::span<const sample_request> samples;
  std::span<const logit_edit> edits;
  std::span<const std::uint32_t> masks;  ///< Token t is bit t % 32 of word t / 32 of a mask.

  std::span<const std::int32_t> heights;  ///< The other two axes of `positions`. Empty if all three are equal.
  std::span<const std::int32_t> widths;
  std::span<const std::int32_t> image_rows;
  std::span<const float> embeddings;  ///< For each of `image_rows`, a row of values for each level.

  /// With data-parallel attention, how many rows and samples each group of ranks has in this step.
  std::span<const std::int32_t> group_rows;
  std::span<const std::int32_t> group_samples;
};

inline int total_of(std::span<const std::int32_t> counts) {
  return std::accumulate(counts.begin(), counts.end(), 0);
}

/// A weighted sum of rows of a table.
struct row_blend {
  std::array<std::int32_t, 4> rows{};
  std::array<float, 4> weights{};
};

/// A step of a vision tower, in host memory. Its rows are patches, and those that make one token are consecutive.
struct patch_inputs {
  std::span<const std::int32_t> grids;  ///< The rows of each tile or image. They cover the rows, in order.
  std::span<const std::int32_t> heights;
  std::span<const std::int32_t> widths;
  std::span<const row_blend> blends;
  int patches_per_token = 1;
};

/// Activations hold a row for each token or patch of the step, for each of its samples, or for each token that its
/// patches make. The last two are like the first two, over all data-parallel groups.
enum class row_set : std::uint8_t { all, sampled, merged, pooled, pooled_sampled };

constexpr row_set pooled(row_set rows) {
  return rows == row_set::all ? row_set::pooled : row_set::pooled_sampled;
}

/// Of `all` or `sampled`.
inline std::span<const std::int32_t> rows_by_group(const step_inputs& step, row_set rows) {
  return rows == row_set::all ? step.group_rows : step.group_samples;
}

class row_counts {
public:
  row_counts() = default;
  explicit row_counts(const step_inputs& step)
      : counts_{step.tokens.size(), step.samples.size(), 0, std::size_t(total_of(step.group_rows)),
                std::size_t(total_of(step.group_samples))} {}
  explicit row_counts(const patch_inputs& step)
      : counts_{step.blends.size(), 0, step.blends.size() / step.patches_per_token} {}

  int operator[](row_set rows) const { return static_cast<int>(counts_[static_cast<std::size_t>(rows)]); }

private:
  std::array<std::size_t, 5> counts_{};
};

/// A row's position on the axis of time (0), height (1) or width (2).
inline int position_on(int axis, const step_inputs& step, int row) {
  if (axis == 0 || step.heights.empty())
    return step.positions[row];
  return axis == 1 ? step.heights[row] : step.widths[row];
}

struct attention_shape {
  int heads = 0;
  int kv_heads = 0;  ///< Each serves `heads / kv_heads` consecutive query heads.
  int head_size = 0;
  int latent_size = 0;  ///< If not 0, there is one KV head, whose values are this many leading elements of its keys.
  float scale = 0;      ///< Multiplies the scores. 0 stands for the usual one.

  int value_size() const { return latent_size > 0 ? latent_size : head_size; }
  int stored_size() const { return latent_size > 0 ? head_size : 2 * head_size; }  ///< Of one KV head and position.
  float score_scale() const { return scale > 0 ? scale : 1 / std::sqrt(static_cast<float>(head_size)); }
};

struct step_limits {
  int tokens = 0;
  int sequences = 0;
  int samples = 0;
  int context_length = 0;
  int vocab_size = 0;
  attention_shape attention;
  int hidden_size = 0;
  int active_experts = 0;  ///< For each token.
  int expert_size = 0;     ///< The inner width of this rank's part of an expert.
  int ranks = 1;
};

struct patch_limits {
  int patches = 0;
  int widest_input = 0;  ///< Of any matrix.
  int heads = 0;
  int head_size = 0;
};

struct kv_spec {
  dtype type = dtype::f16;
  int layers = 0;
  attention_shape attention;
  int block_size = 0;
  std::uint64_t max_bytes = 0;  ///< The pool gets as many whole blocks as fit.
};

}  // namespace dynamo
