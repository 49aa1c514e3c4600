#include "kernels/cpu/experts.hpp"

#include <algorithm>
#include <utility>

#include "kernels/cpu/buffers.hpp"

namespace dynamo::cpu {

void expert_mixer::reserve(int rows, int active, const scratch& memory) {
  active_ = active;
  memory_ = memory;
  choices_.resize(std::size_t(rows) * active);
  order_.reserve(choices_.size());
}

void expert_mixer::mix(const simd_kernels& kernels, const multiplier& multiply, thread_pool& pool, int rows,
                       float_rows in, const expert_weights& experts, float_rows out) {
  const auto expert_of = [&](int choice) { return choices_[choice].index - experts.first; };
  order_.clear();
  for (int choice = 0; choice < rows * active_; ++choice)
    if (expert_of(choice) >= 0 && expert_of(choice) < height_of(*experts.down))
      order_.push_back(choice);
  std::ranges::sort(order_, {}, [&](int choice) { return std::pair{expert_of(choice), choice}; });

  const auto [gathered, inner, sums] = memory_;
  for (int row = 0; row < rows; ++row)
    std::fill_n(sums[row], out.columns, 0.0F);
  for (auto first = order_.begin(); first != order_.end();) {
    const int expert = expert_of(*first);
    const auto count = static_cast<int>(std::ranges::upper_bound(first, order_.end(), expert, {}, expert_of) - first);
    for (int i = 0; i < count; ++i)
      std::copy_n(in[first[i] / active_], in.columns, gathered[i]);
    multiply(pool, count, gathered, view_of(*experts.gate_up, expert), nullptr, inner);
    multiply(pool, count, inner, view_of(*experts.down, expert), nullptr, gathered);
    for (int i = 0; i < count; ++i)
      kernels.add_scaled(gathered[i], choices_[first[i]].weight, out.columns, sums[first[i] / active_]);
    first += count;
  }
  for (int row = 0; row < rows; ++row)
    std::copy_n(sums[row], out.columns, out[row]);
}

}  // namespace dynamo::cpu
