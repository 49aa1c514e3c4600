#pragma once

#include <cstdint>
#include <vector>

#include "base/types.hpp"
#include "engine/timing/work.hpp"
#include "kernels/sampling.hpp"

namespace dynamo {

/// One sequence's share of a step: a run of tokens at consecutive positions.
struct batch_sequence {
  std::int32_t first_token = 0;  ///< Index into `batch_plan::tokens`.
  std::int32_t token_count = 0;
  std::int32_t first_position = 0;  ///< The KV of all earlier positions is in its blocks already.
  std::int32_t first_block = 0;     ///< Start of its table in `batch_plan::block_tables`, which covers the new tokens.
  std::int32_t prompt_tokens = 0;
  std::int32_t guesses = 0;  ///< Of its tokens, those at the end that a stream may not draw after all.
  std::uint64_t images = 0;  ///< A digest of the prompt's images, for an engine that keeps no KV. 0 if it has none.
};

/// Consecutive tokens of a step that take an image's embeddings in place of their own.
struct embedding_run {
  std::int32_t first_token = 0;  ///< Index into `batch_plan::tokens`.
  std::int32_t token_count = 0;
};

/// One step of an engine, as flat arrays of plain values.
struct batch_plan {
  std::vector<token_id> tokens;         ///< One that is negative is `~i`, for what sample i of the step before draws.
  std::vector<std::int32_t> positions;  ///< One for each token.
  std::vector<batch_sequence> sequences;
  std::vector<block_id> block_tables;
  std::vector<sample_request> samples;  ///< In order of their rows. None for a chunk in the middle of a prompt.
  std::vector<logit_edit> edits;
  std::vector<std::uint32_t> masks;

  /// The other two axes of `positions`: one for each token, or none where all three are equal throughout the step.
  std::vector<std::int32_t> heights;
  std::vector<std::int32_t> widths;
  std::vector<embedding_run> embedding_runs;  ///< Ascending.
  std::vector<float> embeddings;  ///< `executor_info::embedding_width` for each token of those runs, in their order.

  step_work work() const {
    step_work sum;
    for (const auto& sequence : sequences) {
      if (sequence.token_count > 1 + sequence.guesses) {
        sum.add_prompt(sequence.first_position, sequence.first_position + sequence.token_count);
        continue;
      }
      for (int row = 0; row < sequence.token_count; ++row)
        sum.add_stream(sequence.first_position);
    }
    return sum;
  }

  /// Calls `visit` with each array of a plan, which may be const.
  template <class Plan, class Visit>
  static void for_each_array(Plan& plan, Visit visit) {
    [&](auto&... arrays) { (visit(arrays), ...); }(plan.tokens, plan.positions, plan.sequences, plan.block_tables,
                                                   plan.samples, plan.edits, plan.masks, plan.heights, plan.widths,
                                                   plan.embedding_runs, plan.embeddings);
  }

  /// Keeps the memory.
  void clear() {
    for_each_array(*this, [](auto& array) { array.clear(); });
  }
};

}  // namespace dynamo
