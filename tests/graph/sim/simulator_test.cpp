#include "graph/sim/simulator.hpp"

#include <spdlog/spdlog.h>

#include <random>

#include "../file/sample.hpp"
#include "graph/sim/capacity.hpp"
#include "graph/sim/summary.hpp"

namespace dynamo::test {
namespace {

using end = sim::request_outcome::end;

struct shape {
  std::string decode;
  std::string gateway;
  std::string router;
  std::optional<std::string> prefill;
};

/// A step takes 10 ms, and 1 ms for each stream and each prompt token.
pb::GraphSpec graph_of(const shape& keys) {
  const std::string worker =
      "engine: sim, sim_step: 10ms, sim_prefill_rate: 1000, sim_decode_rate: 1000, prefill_chunk: 4096";
  auto text = fmt::format(
      "version: 1\nnodes:\n  gateway: {{kind: gateway, {}}}\n  router: {{kind: router, {}}}\n"
      "  decode: {{kind: decode, {}, {}}}\n",
      keys.gateway, keys.router, worker, keys.decode);
  if (keys.prefill)
    text += fmt::format("  prefill: {{kind: prefill, {}, {}}}\n", worker, *keys.prefill);
  return must(spec_of(text + "edges:\n  - gateway -> router -> " + (keys.prefill ? "prefill -> " : "") + "decode\n"));
}

sim::trace steady(int requests, double gap, std::uint32_t input, std::uint32_t output) {
  sim::trace load;
  for (int index = 0; index < requests; ++index)
    load.requests.push_back({index * gap, input, output});
  return load;
}

sim::trace chats(unsigned seed, int requests) {
  std::mt19937 random{seed};
  sim::trace load{.piece_tokens = 32};
  double now = 0;
  for (int index = 0; index < requests; ++index, now += std::exponential_distribution{8.0}(random)) {
    auto& added = load.requests.emplace_back(sim::trace_request{now, 1 + static_cast<std::uint32_t>(random() % 300),
                                                                1 + static_cast<std::uint32_t>(random() % 40)});
    for (std::uint64_t piece = 0, chat = random() % 8; piece < added.input_tokens / 64; ++piece)
      added.pieces.push_back(chat * 100 + piece);
  }
  return load;
}

/// Each simulated worker would log its start.
struct quiet_log {
  quiet_log() { spdlog::set_level(spdlog::level::off); }
  ~quiet_log() { spdlog::set_level(before); }
  spdlog::level::level_enum before = spdlog::get_level();
};

TEST_CASE_FIXTURE(quiet_log, "a lone request takes the time of its steps") {
  const auto run = must(sim::simulate(graph_of({.decode = "replicas: 3"}), steady(1, 0, 500, 11)));
  const auto& outcome = run.requests.at(0);
  CHECK(outcome.how == end::served);
  CHECK(outcome.ttft == doctest::Approx(0.510));
  CHECK(outcome.itl == doctest::Approx(0.011));
  CHECK(outcome.ttft_limit == doctest::Approx(5 * 0.510));
  CHECK(outcome.output_tokens == 11);
  CHECK(run.seconds == doctest::Approx(0.620));
  CHECK(run.gpu_seconds == doctest::Approx(3 * 0.620));
}

TEST_CASE_FIXTURE(quiet_log, "a first token waits for the transfer of its KV") {
  const auto ttft_at = [](const std::string& rate) {
    const auto graph = graph_of({.decode = "sim_transfer_rate: " + rate, .prefill = ""});
    return must(sim::simulate(graph, steady(1, 0, 1024, 2))).requests[0].ttft;
  };
  CHECK(ttft_at("1MiB") - ttft_at("1TiB") == doctest::Approx(1).epsilon(0.01));
}

TEST_CASE_FIXTURE(quiet_log, "prompts hit the cache as far as they share pieces, and copies share nothing") {
  sim::trace load{.requests = {{0, 200, 1, {1, 2, 3}}, {10, 200, 1, {1, 2, 4}}, {20, 200, 1, {1, 2, 3}}, {30, 200, 1}},
                  .piece_tokens = 64};
  const auto run = must(sim::simulate(graph_of({}), load));
  std::vector<std::uint32_t> cached;
  cached.reserve(run.requests.size());
  for (const auto& outcome : run.requests)
    cached.push_back(outcome.cached_tokens);
  CHECK(cached == std::vector<std::uint32_t>{0, 128, 192, 0});

  const auto copied = sim::summarize(must(sim::simulate(graph_of({}), load, {.copies = 3})).requests);
  CHECK(copied.served == 12);
  CHECK(copied.hit_rate == doctest::Approx(sim::summarize(run.requests).hit_rate));
}

TEST_CASE_FIXTURE(quiet_log, "workers share an object store") {
  const sim::trace load{.requests = {{0, 1025, 1, {1, 2}}, {10, 1025, 1, {1, 2}}}};
  const auto cached_with = [&](const std::string& keys) {
    const auto graph = graph_of({.decode = "replicas: 2, peer_pull: false, " + keys, .router = "policy: round-robin"});
    return must(sim::simulate(graph, load)).requests[1].cached_tokens;
  };
  CHECK(cached_with("object_cache: 1GiB") == 1024);
  CHECK(cached_with("disk_cache: 1GiB") == 0);
}

TEST_CASE_FIXTURE(quiet_log, "refusals and failures are misses, and are listed by cause") {
  auto load = steady(10, 0, 10, 10);
  load.requests[0].input_tokens = 2000;
  const auto run = must(sim::simulate(graph_of({.decode = "kv_cache: 1MiB", .gateway = "max_sequences: 4"}), load));
  const auto sum = sim::summarize(run.requests);
  CHECK(sum.served == 4);
  CHECK(sum.refused == 5);
  CHECK(sum.failed == 1);
  CHECK(sum.attainment == doctest::Approx(0.4));
  REQUIRE(run.errors.size() == 2);
  CHECK(run.errors[0].second == 5);
  CHECK(run.errors[0].first.find("max_sequences") != std::string::npos);
}

TEST_CASE_FIXTURE(quiet_log, "each limit of the SLO can be missed") {
  const auto meets = [](const std::string& slo) {
    return must(sim::simulate(graph_of({.gateway = slo}), steady(1, 0, 500, 5))).requests[0].met_slo;
  };
  CHECK(meets("slo_ttft: 520ms, slo_itl: 12ms"));
  CHECK(!meets("slo_ttft: 500ms"));
  CHECK(meets("slo_ttft: 500ms, slo_ttft_slowdown: 1.1"));
  CHECK(!meets("slo_itl: 10ms"));
}

TEST_CASE_FIXTURE(quiet_log, "a fixed number of clients ignores the times") {
  const auto run = must(sim::simulate(graph_of({}), steady(4, 1000, 90, 1), {.clients = 1}));
  CHECK(run.requests.size() == 4);
  CHECK(run.seconds == doctest::Approx(0.4));
}

TEST_CASE_FIXTURE(quiet_log, "no stream is lost to seeded faults, and a seed repeats its run") {
  const std::string tiers = "replicas: 3, kv_cache: 1MiB, host_cache: 1MiB, disk_cache: 4MiB, object_cache: 2MiB";
  std::size_t failovers = 0;
  for (unsigned seed = 1; seed <= 12; ++seed) {
    CAPTURE(seed);
    const auto graph = graph_of({.decode = tiers,
                                 .gateway = "max_attempts: 100",
                                 .router = seed % 3 == 0 ? "policy: random, replicas: 2" : "",
                                 .prefill = seed % 2 == 0 ? std::optional{tiers} : std::nullopt});
    const auto load = chats(seed, 150);
    const sim::run_options options{.seed = seed, .kill_every = 4, .hang_every = 8};
    const auto run = must(sim::simulate(graph, load, options));
    const auto again = must(sim::simulate(graph, load, options));
    CHECK(!run.faults.empty());
    for (std::size_t index = 0; index < load.requests.size(); ++index) {
      const auto& outcome = run.requests.at(index);
      REQUIRE(outcome.how == end::served);
      REQUIRE(outcome.output_tokens == load.requests[index].output_tokens);
      REQUIRE(std::pair{outcome.ttft, outcome.itl} == std::pair{again.requests[index].ttft, again.requests[index].itl});
    }
    failovers += sim::summarize(run.requests).failovers;
  }
  CHECK(failovers > 50);
}

TEST_CASE_FIXTURE(quiet_log, "capacity is where the worker is busy all the time") {
  // A request is 100 ms of work, and one comes each second.
  const auto graph = graph_of({.decode = "max_batch: 1", .gateway = "slo_ttft: 150ms"});
  const auto load = steady(200, 1, 90, 1);
  for (const double first : {1.0, 70.0}) {
    const auto found = must(sim::find_capacity(graph, load, {.speedup = first}));
    CHECK(found.speedup == doctest::Approx(10).epsilon(0.012));
    CHECK(sim::summarize(found.run.requests).is_within_capacity());
  }
}

TEST_CASE_FIXTURE(quiet_log, "one starved request is beyond capacity, however many meet the SLO") {
  auto load = steady(50, 10, 10, 1);
  load.requests[7].input_tokens = 1500;
  const auto found = must(sim::find_capacity(graph_of({.gateway = "slo_ttft: 100ms"}), load, {}));
  CHECK(found.speedup == 0);
  CHECK(sim::summarize(found.run.requests).attainment == doctest::Approx(0.98));
}

TEST_CASE_FIXTURE(quiet_log, "a trace too small to overload a graph has no capacity to find") {
  CHECK(must(sim::find_capacity(graph_of({}), steady(3, 1, 10, 2), {})).is_unbounded);
}

TEST_CASE_FIXTURE(quiet_log, "a run that cannot be made says why") {
  CHECK(fails_with(sim::simulate(graph_of({}), {}).status(), "no requests"));
  CHECK(fails_with(sim::simulate(graph_of({}), steady(2, 1, 1, 1), {.speedup = 1e-12}).status(), "ten years"));
  CHECK(fails_with(
      sim::simulate(graph_of({.decode = "gpu: h200, sim_model: Llama-3.1-8B"}), steady(6000, 0, 130000, 1)).status(),
      "prompt tokens; lower the load"));
  CHECK(fails_with(sim::simulate(graph_of({.decode = "kv_cache: 1KiB"}), steady(1, 0, 1, 1)).status(),
                   "decode cannot start"));
  auto load = steady(1, 0, 1, 1);
  load.models = {"sim", "other"};
  CHECK(fails_with(sim::simulate(graph_of({}), load).status(), "does not serve 'other'"));
}

}  // namespace
}  // namespace dynamo::test
