#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "engine/echo_executor.hpp"
#include "engine/scheduler/scheduler.hpp"
#include "engine/timing/step_fit.hpp"
#include "support/environment.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {

inline constexpr int unlimited = 1 << 20;

/// A scheduler on the echo engine, which answers wrongly if a block is misplaced.
struct echo_engine {
  explicit echo_engine(int blocks, int chunk = 0, int max_batch = 8, int context_length = 1000, int groups = 1)
      : core{{.block_size = 4,
              .total_blocks = blocks,
              .context_length = context_length,
              .vocab_size = 50000,
              .max_batch = max_batch,
              .prefill_chunk = chunk,
              .largest_auto_chunk = 4096,
              .groups = groups}},
        device{must(make_echo_executor({.kv_cache_bytes = blocks * 4096UL, .block_size = 4}))} {}

  /// From now on steps take `slowdown` times these costs, and the scheduler believes in the costs themselves.
  void measure(const step_costs& costs, double slowdown = 1) {
    for (int round = 0; round < 20; ++round)
      for (const step_work& work : {step_work{1, 1}, {8, 8}, {8, 8000}, {0, 0, 500, 500}, {0, 0, 500, 5e6}})
        steps.add(work, costs.of(work));
    core.set_measurements(steps);
    step_seconds = [=](const step_work& work) { return slowdown * costs.of(work); };
  }

  void add(const pb::Sequence& sequence, int credit = unlimited) {
    REQUIRE(core.add(sequence, duty::generate, credit, now) == absl::OkStatus());
  }

  /// Returns the tokens in the step. `meanwhile` runs while it is in flight.
  int step(const std::function<void()>& meanwhile = [] {}) {
    const auto* plan = core.plan_step(now);
    if (plan == nullptr)
      return 0;
    const auto tokens = static_cast<int>(plan->tokens.size());
    REQUIRE(tokens <= core.limits().max_step_tokens());
    REQUIRE(std::ssize(plan->sequences) <= core.limits().max_batch);
    const int group_size = core.limits().total_blocks / core.limits().groups;
    for (const auto& sequence : plan->sequences)
      for (int index = 0; index * 4 < sequence.first_position + sequence.token_count; ++index)
        REQUIRE(plan->block_tables[sequence.first_block + index] / group_size ==
                plan->block_tables[sequence.first_block] / group_size);
    meanwhile();
    now += from_seconds(step_seconds(plan->work()));
    device->launch(*plan, [&](const auto& results) {
      for (const auto& update : core.complete(*results, now)) {
        outcomes[update.id()].add(update);
        token_times[update.id()].push_back(to_seconds(now.time_since_epoch()));
      }
    });
    return tokens;
  }

  int run() {
    int total = 0;
    while (const int tokens = step())
      total += tokens;
    return total;
  }

  step_fit steps;
  scheduler core;
  std::unique_ptr<executor> device;
  std::map<sequence_id, outcome> outcomes;
  std::map<sequence_id, std::vector<double>> token_times;
  std::function<double(const step_work&)> step_seconds = [](const step_work&) { return 0.1; };
  time_point now;
};

}  // namespace dynamo::test
