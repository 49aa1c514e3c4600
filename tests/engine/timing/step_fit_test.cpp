#include "engine/timing/step_fit.hpp"

#include <cmath>
#include <random>

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

step_work random_step(std::mt19937& random, bool with_prompt) {
  step_work work;
  for (auto streams = random() % 16 + (with_prompt ? 0 : 1); streams > 0; --streams)
    work.add_stream(static_cast<double>(random() % 4000));
  if (const auto first = static_cast<double>(random() % 4000); with_prompt)
    work.add_prompt(first, first + 2 + static_cast<double>(random() % 500));
  return work;
}

double worst_error(const step_fit& fit, const step_costs& truth, std::mt19937& random) {
  double worst = 0;
  for (int i = 0; i < 100; ++i) {
    const auto work = random_step(random, i % 2 == 0);
    worst = std::max(worst, std::abs(fit.costs().of(work) / truth.of(work) - 1));
  }
  return worst;
}

}  // namespace

TEST_CASE("step costs are learnt through noise and stalls, kept through long outputs, and follow a change") {
  for (unsigned seed = 0; seed < 10; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const auto some = [&](double usual) { return usual * std::exp(std::uniform_real_distribution{-2.0, 2.0}(random)); };
    step_costs truth{some(6e-3), some(5e-4), some(5e-7), some(7e-4), seed % 2 == 0 ? 0 : some(1e-7)};
    step_fit fit;
    const auto run = [&](int steps, bool with_prompts) {
      for (int i = 0; i < steps; ++i) {
        const auto work = random_step(random, with_prompts && i % 4 == 0);
        const double stall = random() % 100 == 0 ? 3 : 0;
        fit.add(work, truth.of(work) * std::uniform_real_distribution{0.9, 1.1}(random) + stall);
      }
    };
    run(400, true);
    CHECK(worst_error(fit, truth, random) < 0.15);
    run(20000, false);
    CHECK(worst_error(fit, truth, random) < 0.15);
    truth.prompt_token *= 2;
    run(2000, true);
    CHECK(worst_error(fit, truth, random) < 0.15);
    const auto costs = fit.costs();
    CHECK(std::min({costs.step, costs.stream, costs.stream_context, costs.prompt_token, costs.prompt_context}) >= 0);
  }
}

TEST_CASE("steps that take no time give finite costs") {
  step_fit fit;
  CHECK(fit.costs().step == step_fit::typical.step);
  fit.add({.prompt_tokens = 100}, 0);
  CHECK(fit.costs().of({.streams = 1, .prompt_tokens = 100}) < 1e-4);
}

}  // namespace dynamo::test
