#pragma once

#include <span>
#include <vector>

#include "kernels/backend.hpp"
#include "kernels/cpu/simd_kernels.hpp"

namespace dynamo::cpu {

/// Runs each expert on the rows that chose it. A row's outputs are added in the order of the experts' indices, so they
/// do not depend on the other rows.
class expert_mixer {
public:
  /// Each has room for all of a step's rows.
  struct scratch {
    float_rows gathered;
    float_rows inner;
    float_rows sums;
  };

  void reserve(int rows, int active, const scratch& memory);

  std::span<chosen_expert> choices_of(int row) { return std::span{choices_}.subspan(row * active_, active_); }

  void mix(const simd_kernels& kernels, const multiplier& multiply, thread_pool& pool, int rows, float_rows in,
           const expert_weights& experts, float_rows out);

private:
  int active_ = 0;
  scratch memory_;
  std::vector<chosen_expert> choices_;
  std::vector<int> order_;  // Indices of `choices_`, by expert.
};

}  // namespace dynamo::cpu
