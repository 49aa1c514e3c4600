#include "engine/timing/steady_state.hpp"

#include <cmath>
#include <deque>

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

constexpr step_costs h200_costs{4e-3, 4e-5, 3e-8, 1.4e-5, 1e-9};

worker_timing worker_holding(std::uint64_t tokens) {
  return {.step_seconds = [](const step_work& work) { return h200_costs.of(work); },
          .kv_token_bytes = 4,
          .kv_bytes = 4 * tokens};
}

doctest::Approx within(double share, double value) {
  return doctest::Approx(value).scale(0).epsilon(share);
}

/// The slow twin of `aggregated_state`, for a pool with room for all. Clients start one after another.
steady_state step_by_step(const steady_load& load) {
  struct request {
    double computed = 0;
    double first_token_at = 0;
  };
  std::deque<request> requests;
  const auto spacing = static_cast<int>(load.output_tokens / load.concurrency);
  const auto warm_steps = static_cast<int>(3 * load.output_tokens);
  double now = 0;
  double warm_at = 0;
  double ended = 0;
  double token_seconds = 0;
  for (int step = 0; step < 10 * warm_steps; ++step) {
    if (step % spacing == 0 && static_cast<double>(requests.size()) < load.concurrency)
      requests.emplace_back();
    step_work work;
    for (auto& each : requests) {
      const double chunk = std::min(load.prompt_tokens - each.computed, load.prefill_chunk - work.prompt_tokens);
      if (each.computed >= load.prompt_tokens) {
        work.add_stream(each.computed++);
      } else {
        work.add_prompt(each.computed, each.computed + chunk);
        each.computed += chunk;
      }
    }
    now += h200_costs.of(work);
    warm_at = step < warm_steps ? now : warm_at;
    for (auto& each : requests)
      each.first_token_at = each.computed == load.prompt_tokens ? now : each.first_token_at;
    if (requests.front().computed == load.prompt_tokens + load.output_tokens - 1) {
      if (step >= warm_steps) {
        ended += 1;
        token_seconds += (now - requests.front().first_token_at) / (load.output_tokens - 1);
      }
      requests.pop_front();
      requests.emplace_back();
    }
  }
  return {.token_seconds = token_seconds / ended, .requests_per_second = ended / (now - warm_at)};
}

}  // namespace

TEST_CASE("the steady state agrees with stepping through the load") {
  for (const auto& load : {steady_load{1, 1000, 100}, {16, 4000, 128}, {32, 500, 200}, {8, 8000, 200, 8, 2048}}) {
    CAPTURE(load.concurrency);
    const auto estimate = aggregated_state(worker_holding(1 << 30), load);
    const auto stepped = step_by_step(load);
    CHECK(estimate.token_seconds == within(0.03, stepped.token_seconds));
    CHECK(estimate.requests_per_second == within(0.05, stepped.requests_per_second));
  }
}

TEST_CASE("one client sees the unloaded times") {
  auto worker = worker_holding(1 << 20);
  worker.request_seconds = 0.01;
  const steady_load alone{1, 3000, 100};
  CHECK(aggregated_state(worker, alone).first_token_seconds == within(1e-9, worker.unloaded_prefill_seconds(3000)));
  CHECK(prefill_state(worker, alone).first_token_seconds == within(1e-9, worker.unloaded_prefill_seconds(3000)));
  CHECK(aggregated_state(worker, alone).token_seconds == decode_state(worker, alone).token_seconds);
  CHECK(aggregated_state(worker, {2, 3000, 100}).token_seconds > decode_state(worker, {2, 3000, 100}).token_seconds);
}

TEST_CASE("clients beyond the pool or the batch limit only wait") {
  const auto worker = worker_holding(11'000);
  for (const auto state_of : {aggregated_state, prefill_state, decode_state}) {
    const auto full = state_of(worker, {20, 1000, 200});
    const auto crowded = state_of(worker, {40, 1000, 200});
    CHECK(crowded.batch == full.batch);
    CHECK(crowded.token_seconds == full.token_seconds);
    CHECK(crowded.first_token_seconds == within(1e-9, full.first_token_seconds + 20 / full.requests_per_second));
    CHECK(state_of(worker, {20, 1000, 200, 4}).batch == 4);

    const auto too_long = state_of(worker, {1, 12'000, 1});
    CHECK(too_long.requests_per_second == 0);
    CHECK(std::isinf(too_long.first_token_seconds));
  }
  CHECK(decode_state(worker, {20, 1000, 200}).batch == 10);
}

}  // namespace dynamo::test
