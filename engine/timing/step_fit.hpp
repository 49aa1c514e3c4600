#pragma once

#include <array>
#include <cstddef>

#include "engine/timing/work.hpp"

namespace dynamo {

/// Learns a device's costs from the steps that it has run lately, by non-negative least squares on the relative error.
/// What the steps leave open keeps the proportions of `typical`.
class step_fit {
public:
  static constexpr step_costs typical{
      .step = 1e-2, .stream = 2e-4, .stream_context = 2e-7, .prompt_token = 2e-4, .prompt_context = 2e-8};

  void add(const step_work& work, double seconds);

  bool has_seen_step() const { return with_prompts_.weight + without_prompts_.weight > 0; }
  bool has_seen_prompt() const { return with_prompts_.weight > 0; }
  step_costs costs() const;

  static constexpr std::size_t terms = 5;
  using vector = std::array<double, terms>;
  using matrix = std::array<vector, terms>;

private:
  /// Normal equations, in units of `typical`.
  struct sums {
    matrix products{};
    vector targets{};
    double weight = 0;
  };

  // Each kind of step displaces only its own, so that long outputs do not erase what is known of prompts.
  sums with_prompts_;
  sums without_prompts_;
};

}  // namespace dynamo
