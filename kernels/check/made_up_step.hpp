#pragma once

#include <numeric>
#include <vector>

#include "kernels/step.hpp"

namespace dynamo {

/// The arrays of a step, for a scenario.
struct made_up_step {
  /// A step of one sequence, for operations that need no KV. The first `sampled` rows are sampled.
  static made_up_step of_rows(int rows, int sampled = 0) {
    made_up_step step;
    step.add_run(rows, 0, std::vector<block_id>(rows));
    for (int row = 0; row < sampled; ++row)
      step.samples.push_back({.row = row});
    return step;
  }

  void add_run(int rows, int first_position, std::span<const block_id> table) {
    runs.push_back({static_cast<int>(tokens.size()), rows, first_position, static_cast<int>(blocks.size())});
    blocks.insert(blocks.end(), table.begin(), table.end());
    tokens.resize(tokens.size() + rows);
    positions.resize(tokens.size());
    std::iota(positions.end() - rows, positions.end(), first_position);
  }

  /// Valid until the next change.
  const step_inputs& inputs() {
    return view = {tokens,  positions, runs,       blocks,     samples,    edits,     masks,
                   heights, widths,    image_rows, embeddings, group_rows, group_rows};
  }

  std::vector<token_id> tokens;
  std::vector<std::int32_t> positions;
  std::vector<token_run> runs;
  std::vector<block_id> blocks;
  std::vector<sample_request> samples;
  std::vector<logit_edit> edits;
  std::vector<std::uint32_t> masks;
  std::vector<std::int32_t> heights;
  std::vector<std::int32_t> widths;
  std::vector<std::int32_t> image_rows;
  std::vector<float> embeddings;
  std::vector<std::int32_t> group_rows;
  step_inputs view;
};

/// For such a step.
inline step_limits limits_for_rows(int rows, int hidden_size) {
  return {.tokens = rows,
          .sequences = 1,
          .samples = rows,
          .context_length = rows,
          .vocab_size = hidden_size,
          .attention = {1, 1, 2},
          .hidden_size = hidden_size};
}

}  // namespace dynamo
