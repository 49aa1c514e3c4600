#pragma once

#include <cstddef>
#include <cstdint>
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
  std::span<const token_id> tokens;
  std::span<const std::int32_t> positions;  ///< For the rotary embedding.
  std::span<const token_run> runs;          ///< They cover the rows, in order.
  std::span<const block_id> block_tables;
  std::span<const sample_request> samples;
  std::span<const logit_edit> edits;
  std::span<const std::uint32_t> masks;  ///< Token t is bit t % 32 of word t / 32 of a mask.
};

/// Activations hold a row for each token of the step, or only one for each of its samples.
enum class row_set : std::uint8_t { all, sampled };

inline int count_rows(const step_inputs& step, row_set rows) {
  return static_cast<int>(rows == row_set::all ? step.tokens.size() : step.samples.size());
}

struct attention_shape {
  int heads = 0;
  int kv_heads = 0;  ///< Each serves `heads / kv_heads` consecutive query heads.
  int head_size = 0;
};

struct step_limits {
  int tokens = 0;
  int sequences = 0;
  int samples = 0;
  int context_length = 0;
  int vocab_size = 0;
  attention_shape attention;
};

struct kv_spec {
  dtype type = dtype::f16;
  int layers = 0;
  attention_shape attention;
  int block_size = 0;
  std::uint64_t max_bytes = 0;  ///< The pool gets as many whole blocks as fit.
};

}  // namespace dynamo
