#include "engine/timing/step_fit.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "engine/timing/least_squares.hpp"

namespace dynamo {
namespace {

using vector = step_fit::vector;
using matrix = step_fit::matrix;
constexpr auto terms = step_fit::terms;

constexpr double prompt_steps_remembered = 64;
constexpr double other_steps_remembered = 512;
constexpr double pull_of_typical = 0.003;  // As much as this share of a step.
constexpr double shortest_step = 1e-6;

double total(const vector& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

}  // namespace

void step_fit::add(const step_work& work, double seconds) {
  vector shares{typical.step, typical.stream * work.streams, typical.stream_context * work.stream_context,
                typical.prompt_token * work.prompt_tokens, typical.prompt_context * work.prompt_context};
  for (auto& share : shares)
    share /= std::max(seconds, shortest_step);
  const bool has_prompt = work.prompt_tokens > 0;
  auto& into = has_prompt ? with_prompts_ : without_prompts_;
  const double kept = 1 - 1 / (has_prompt ? prompt_steps_remembered : other_steps_remembered);
  into.weight = into.weight * kept + 1;
  for (std::size_t row = 0; row < terms; ++row) {
    into.targets[row] = into.targets[row] * kept + shares[row];
    for (std::size_t column = 0; column < terms; ++column)
      into.products[row][column] = into.products[row][column] * kept + shares[row] * shares[column];
  }
}

step_costs step_fit::costs() const {
  if (!has_seen_step())
    return typical;
  // The best fits that keep the typical proportions. Devices differ most in how prompts compare with streams.
  const auto scale_of = [](const sums& steps, const sums& otherwise) {
    const auto& used = steps.weight > 0 ? steps : otherwise;
    return total(used.targets) /
           std::transform_reduce(used.products.begin(), used.products.end(), 0.0, std::plus{}, total);
  };
  const double for_streams = scale_of(without_prompts_, with_prompts_);
  const double for_prompts = scale_of(with_prompts_, without_prompts_);
  const vector scales{for_streams, for_streams, for_streams, for_prompts, for_prompts};

  matrix left{};
  vector right{};
  for (std::size_t row = 0; row < terms; ++row) {
    right[row] = with_prompts_.targets[row] + without_prompts_.targets[row] + pull_of_typical / scales[row];
    for (std::size_t column = 0; column < terms; ++column)
      left[row][column] = with_prompts_.products[row][column] + without_prompts_.products[row][column];
    left[row][row] += pull_of_typical / (scales[row] * scales[row]);
  }
  const auto factors = normal_equations<terms>{left, right}.solve_non_negative();
  return {.step = typical.step * factors[0],
          .stream = typical.stream * factors[1],
          .stream_context = typical.stream_context * factors[2],
          .prompt_token = typical.prompt_token * factors[3],
          .prompt_context = typical.prompt_context * factors[4]};
}

}  // namespace dynamo
