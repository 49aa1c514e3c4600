#pragma once

#include <cmath>
#include <vector>

#include "base/status.hpp"
#include "kernels/step.hpp"

namespace dynamo {

/// A made-up step of streams, each at its first token. It overwrites blocks of the pool.
class stream_probe {
public:
  stream_probe(int rows, int blocks, int vocab_size) : positions_(rows) {
    for (int row = 0; row < rows; ++row) {
      blocks_.push_back(row % blocks);
      tokens_.push_back(blocks_.back() % vocab_size);  // Rows that share a block write the same to it.
      runs_.push_back({.first_row = row, .rows = 1, .first_block = row});
      samples_.push_back({.row = row, .top_logprobs = 1});
    }
    step_ = {tokens_, positions_, runs_, blocks_, samples_};
  }
  stream_probe(const stream_probe&) = delete;
  stream_probe& operator=(const stream_probe&) = delete;

  const step_inputs& step() const { return step_; }

  static absl::Status compare(std::span<const sample_result> actual, std::span<const sample_result> expected) {
    constexpr float tolerance = 0.1F;
    for (std::size_t row = 0; row < actual.size(); ++row)
      if (actual[row].alternative_count != expected[row].alternative_count ||
          !(std::abs(actual[row].chosen.logprob - expected[row].chosen.logprob) <= tolerance))
        return make_error(absl::StatusCode::kInternal, "in a step of {} streams, a logprob is {} where it should be {}",
                          actual.size(), actual[row].chosen.logprob, expected[row].chosen.logprob);
    return absl::OkStatus();
  }

private:
  std::vector<token_id> tokens_;
  std::vector<std::int32_t> positions_;
  std::vector<token_run> runs_;
  std::vector<block_id> blocks_;
  std::vector<sample_request> samples_;
  step_inputs step_;
};

}  // namespace dynamo
