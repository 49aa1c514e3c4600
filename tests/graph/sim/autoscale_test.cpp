#include <random>

#include "../file/sample.hpp"
#include "graph/sim/simulator.hpp"
#include "graph/sim/summary.hpp"
#include "support/captured_log.hpp"

namespace dynamo::test {
namespace {

struct planned_graph {
  std::string planner;
  std::string decode;
  std::optional<std::string> prefill;
  bool is_conditional = false;
  std::string gateway;
};

/// An aggregated replica serves up to 10 requests a second of 100 tokens in and 30 out, and starts in 10 s.
pb::GraphSpec spec_for(const planned_graph& keys) {
  const std::string worker =
      "engine: sim, sim_step: 10ms, sim_prefill_rate: 2000, sim_decode_rate: 1000, sim_start: 10s, max_replicas: 12";
  auto text = fmt::format(
      "version: 1\nnodes:\n  gateway: {{kind: gateway, {}}}\n  router: {{kind: router}}\n"
      "  planner: {{kind: planner, interval: 2s, scale_down_delay: 20s, {}}}\n  decode: {{kind: decode, {}, {}}}\n",
      keys.gateway, keys.planner, worker, keys.decode);
  if (keys.prefill)
    text += fmt::format("  prefill: {{kind: prefill, {}, {}}}\n", worker, *keys.prefill);
  text += fmt::format("edges:\n  - gateway -> router -> {}decode\n", keys.prefill ? "prefill -> " : "");
  return must(spec_of(text + (keys.is_conditional ? "  - router -> decode\n" : "")));
}

struct load_phase {
  double seconds = 0;
  double rate = 0;
  std::uint32_t input = 100;
  std::uint32_t output = 30;
};

sim::trace poisson_phases(const std::vector<load_phase>& phases) {
  std::mt19937 random{1};
  sim::trace load;
  for (double start = 0; const auto& phase : phases) {
    for (double now = start; phase.rate > 0 && now < start + phase.seconds;) {
      load.requests.push_back({now, phase.input, phase.output});
      now += std::exponential_distribution{phase.rate}(random);
    }
    start += phase.seconds;
  }
  return load;
}

/// The first pool is decode.
sim::pool_sample pool_at(const sim::run_result& run, double seconds, std::size_t pool = 0) {
  const auto found = std::ranges::lower_bound(run.timeline, seconds, {}, &sim::timeline_point::seconds);
  REQUIRE(found != run.timeline.end());
  return found->pools.at(pool);
}

sim::summary summary_between(const sim::run_result& run, double first, double last) {
  const auto from = [&](double seconds) {
    return std::ranges::lower_bound(run.requests, seconds, {}, &sim::request_outcome::arrival);
  };
  return sim::summarize({from(first), from(last)});
}

TEST_CASE("a planner follows a step up and down, fails no request, and logs why") {
  const captured_log log;
  const auto load = poisson_phases({{40, 4}, {90, 30}, {60, 4}});
  const auto run = must(sim::simulate(spec_for({}), load));
  CHECK(run.errors.empty());
  CHECK(pool_at(run, 39).ready == 1);
  CHECK(pool_at(run, 125).ready >= 4);
  CHECK(pool_at(run, 125).ready <= 5);
  CHECK(pool_at(run, 185).ready == 1);
  CHECK(summary_between(run, 90, 190).attainment > 0.95);
  CHECK(log.count("the planner scales decode") == std::ssize(run.decisions));
  CHECK(log.count("requests/s of 100 tokens in and 30 out") > 0);
  CHECK(must(sim::simulate(spec_for({}), load)).gpu_seconds == run.gpu_seconds);
}

TEST_CASE("a spike leaves no replicas behind") {
  const captured_log log;
  const auto run = must(sim::simulate(spec_for({}), poisson_phases({{40, 4}, {5, 50}, {75, 4}})));
  CHECK(run.errors.empty());
  CHECK(pool_at(run, 60).ready > 1);
  CHECK(pool_at(run, 110).ready == 1);
}

TEST_CASE("scale-down: a worker is removed during one-minute generations, and they all finish") {
  const captured_log log;
  const auto run = must(sim::simulate(spec_for({.decode = "replicas: 3"}), {.requests = {3, {0, 100, 5000}}}));
  CHECK(run.seconds > 60);
  CHECK(pool_at(run, 58).ready == 1);
  CHECK(pool_at(run, 58).draining == 0);
  for (const auto& request : run.requests) {
    CHECK(request.output_tokens == 5000);
    CHECK(request.failovers == 0);
  }
}

TEST_CASE("scale-down: a decode worker is taken while requests run and queue, and all finish whole") {
  const captured_log log;
  const auto graph =
      spec_for({.planner = "gpu_budget: 3", .decode = "replicas: 2, max_batch: 2", .prefill = "max_batch: 2"});
  sim::trace load{.requests = {3, {0, 100, 4000}}};
  for (const auto& request : poisson_phases({{1}, {20, 3, 2000, 2}}).requests)
    load.requests.push_back(request);
  const auto run = must(sim::simulate(graph, load));
  CHECK(std::ranges::count(run.decisions, "decode", [](const auto& each) { return each.what.switched_from; }) > 0);
  CHECK(run.errors.empty());
  for (std::size_t index = 0; index < load.requests.size(); ++index)
    CHECK(run.requests[index].output_tokens == load.requests[index].output_tokens);
}

TEST_CASE("requests that wait for a full decode pool do not enlarge the prefill pool") {
  const captured_log log;
  auto graph = spec_for({.decode = "max_batch: 2", .prefill = ""});
  std::ranges::find(*graph.mutable_nodes(), "decode", &pb::NodeSpec::name)->set_max_replicas(1);
  const auto run = must(sim::simulate(graph, poisson_phases({{100, 8}})));
  CHECK(summary_between(run, 50, 100).attainment < 0.1);
  CHECK(pool_at(run, 99, 1).ready + pool_at(run, 99, 1).starting == 1);
}

TEST_CASE("requests that a gateway refuses count as load") {
  const captured_log log;
  const auto run = must(sim::simulate(spec_for({.gateway = "max_sequences: 8"}), poisson_phases({{30, 40}})));
  CHECK(summary_between(run, 0, 10).refused > 200);
  CHECK(pool_at(run, 12).ready + pool_at(run, 12).starting >= 4);
}

TEST_CASE("a request that finds its pools at zero waits for one start") {
  const captured_log log;
  planned_graph keys{.planner = "idle_delay: 30s", .decode = "min_replicas: 0"};
  SUBCASE("aggregated") {}
  SUBCASE("disaggregated") {
    keys.prefill = "min_replicas: 0";
  }
  const auto run = must(sim::simulate(spec_for(keys), {.requests = {{0, 100, 30}, {200.5, 100, 30}}}));
  CHECK(pool_at(run, 25).ready == 1);
  CHECK(pool_at(run, 100).ready == 0);
  CHECK(run.errors.empty());
  CHECK(run.requests[1].ttft == doctest::Approx(10.1).epsilon(0.02));
}

TEST_CASE("at its budget, a planner switches workers when long prompts give way to long outputs") {
  const captured_log log;
  const auto graph = spec_for({.planner = "gpu_budget: 5", .decode = "replicas: 1", .prefill = "replicas: 4"});
  const auto run = must(sim::simulate(graph, poisson_phases({{40, 10, 600, 10}, {120, 10, 20, 200}})));
  CHECK(run.errors.empty());
  CHECK(pool_at(run, 38, 1).ready == 4);
  CHECK(pool_at(run, 150, 1).ready == 1);
  CHECK(pool_at(run, 150, 0).ready >= 3);
  CHECK(std::ranges::count(run.decisions, "prefill", [](const auto& each) { return each.what.switched_from; }) > 0);
  CHECK(summary_between(run, 120, 160).attainment > 0.95);
  CHECK(run.gpu_seconds <= 5 * run.seconds + 1e-3);
}

TEST_CASE("a conditional graph is sized by where the router sends its prompts") {
  const captured_log log;
  const auto run =
      must(sim::simulate(spec_for({.prefill = "", .is_conditional = true}), poisson_phases({{150, 10, 500, 30}})));
  CHECK(run.errors.empty());
  CHECK(summary_between(run, 90, 150).attainment > 0.9);
  CHECK(pool_at(run, 145, 0).ready + pool_at(run, 145, 1).ready <= 7);
}

TEST_CASE("a planner keeps to its budget while workers are killed") {
  const captured_log log;
  for (std::uint64_t seed = 1; seed <= 3; ++seed) {
    CAPTURE(seed);
    const auto run = must(sim::simulate(spec_for({.planner = "gpu_budget: 4", .prefill = ""}),
                                        poisson_phases({{20, 45}, {50, 2}}), {.seed = seed, .kill_every = 25}));
    std::uint32_t most = 0;
    for (const auto& point : run.timeline) {
      const auto held = [&](std::size_t pool) {
        return point.pools[pool].ready + point.pools[pool].starting + point.pools[pool].draining;
      };
      most = std::max(most, held(0) + held(1));
    }
    CHECK(most == 4);
  }
}

}  // namespace
}  // namespace dynamo::test
