// What the actors make of a planner's doings: workers that change their role, and pools that sleep.
#include <array>

#include "support/environment.hpp"
#include "transport/error.hpp"
#include "virtual_graph.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

TEST_CASE("a worker that turns to prefill hands its streams on, and serves its cache in the new role") {
  virtual_graph graph{1};
  const auto prefill = graph.add_worker(pb::PREFILL, virtual_graph::pool_of(200));
  const auto first = graph.add_worker(pb::DECODE, virtual_graph::pool_of(200));
  graph.start();
  const auto& stream = graph.submit(1, counting(200));
  graph.run_until([&] { return stream.tokens.size() >= 30; });
  graph.switch_role(first);
  graph.switch_role(prefill);
  graph.run_for(1s);
  CHECK(stream.tokens == counting(200));
  CHECK(std::pair{stream.moves, stream.failovers} == std::pair{1U, 0U});

  const auto& next = graph.submit(2, counting(200));
  graph.run_for(1s);
  CHECK(next.tokens == counting(200));
  CHECK(std::pair{next.prefill.prefill_worker(), next.prefill.decode_worker()} == std::pair{first, prefill});
  CHECK(next.prefill.cached_tokens() >= 196);
  CHECK(graph.is_idle());
}

TEST_CASE("a stream goes on at a worker that has turned to prefill while no decode worker has room") {
  virtual_graph graph{1};
  auto narrow = virtual_graph::sim_of(1000);
  narrow.set_max_batch(1);
  graph.add_worker(pb::PREFILL, narrow);
  graph.add_worker(pb::DECODE, narrow);
  graph.add_worker(pb::DECODE, narrow);
  graph.start();
  const auto& stream = graph.submit(make_sequence(1, counting(10), 2000));
  graph.submit(make_sequence(2, counting(10, 1), 600));
  graph.run_for(200ms);
  const auto turned = stream.prefill.decode_worker();
  graph.switch_role(turned);
  graph.run_for(2s);
  CHECK(stream.tokens.size() > 350);
  CHECK(stream.moves == 0);
  graph.run_for(10s);
  CHECK(stream.tokens.size() == 2000);
  CHECK(stream.prefill.decode_worker() != turned);
}

TEST_CASE("two workers that swap roles, each with its pool reserved for the other's prompt, do not wait for ever") {
  int standoffs = 0;
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    virtual_graph graph{seed};
    graph.add_router();  // It knows nothing of what the first has booked.
    const auto first = graph.add_worker(pb::PREFILL, virtual_graph::pool_of(20));
    const auto second = graph.add_worker(pb::DECODE, virtual_graph::pool_of(20));
    graph.start();
    graph.set_frozen(second, true);
    const auto& before = graph.submit(make_sequence(1, counting(60), 5));
    graph.run_for(0ms);
    graph.switch_role(first);
    graph.switch_role(second);
    graph.run_for(0ms);
    const auto& after = graph.submit(make_sequence(2, counting(60, 1000), 5));
    graph.run_for(0ms);
    graph.set_frozen(second, false);
    graph.run_for(virtual_graph::lease / 2);
    standoffs += before.tokens.empty() && after.tokens.empty() ? 1 : 0;
    graph.run_for(virtual_graph::lease * 3);
    CHECK(before.tokens == counting(5));
    CHECK(after.tokens == counting(5, 1000));
    CHECK(graph.is_idle());
  }
  CHECK(standoffs > 0);
}

TEST_CASE("through any changes of role in small pools, every answer is exact and nothing is left held") {
  unsigned moves = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    auto chosen = virtual_graph::routed_by(std::vector{"cost", "dynamo", "random"}[seed % 3]);
    chosen.conditional = seed % 4 == 0;
    virtual_graph graph{seed, chosen};
    auto& random = graph.random;
    auto settings = virtual_graph::pool_of(20);
    settings.set_max_batch(3);
    graph.add_router();  // Two routers book the same room twice.
    std::array<std::vector<replica_id>, 2> pools;
    for (unsigned count = 0; count < 2 + seed % 5 / 2; ++count)
      pools[count % 2].push_back(graph.add_worker(count % 2 == 0 ? pb::PREFILL : pb::DECODE, settings));
    graph.set_expected(pb::PREFILL, true);  // In a swap, a router may for a moment see a node with no worker.
    graph.set_expected(pb::DECODE, true);
    graph.start();

    std::vector<std::pair<std::vector<token_id>, const outcome*>> expected;
    for (sequence_id id = 1; id <= 30; ++id) {
      const auto prompt = random_prompt(random, 36);
      expected.emplace_back(prompt, &graph.submit(make_sequence(id, prompt, 37)));
      for (auto events = random() % 60; events > 0; --events)
        graph.step();
      if (random() % 3 != 0)
        continue;
      for (auto side = random() % 2;; side = 1 - side) {
        graph.switch_role(pools[1 - side].emplace_back(pools[side].front()));
        pools[side].erase(pools[side].begin());
        if (!pools[side].empty())
          break;
      }
    }
    graph.run_for(30s);
    for (const auto& [prompt, result] : expected) {
      REQUIRE(result->error.message() == "");
      REQUIRE(result->tokens == prompt);
      REQUIRE(result->failovers == 0);
      moves += result->moves;
    }
    REQUIRE(graph.is_idle());
    REQUIRE(graph.failures.empty());
  }
  CHECK(moves > 40);
}

TEST_CASE("a request for a sleeping pool") {
  auto chosen = virtual_graph::routed_by();
  chosen.gateway.set_failover_timeout_ms(1000);
  virtual_graph graph{1, chosen};
  graph.set_sleeping(true);
  graph.start();
  CHECK(graph.gateway().can_serve("").ok());
  const auto& result = graph.submit(1, counting(9));
  graph.run_for(5s);
  REQUIRE(result.finish == pb::UNFINISHED);

  SUBCASE("is held for as long as the start takes") {
    graph.set_expected(pb::DECODE, true);
    graph.run_for(20min);
    CHECK(graph.gateway().can_serve("").ok());
    graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
    graph.set_expected(pb::DECODE, false);
    graph.run_for(1s);
    CHECK(result.tokens == counting(9));
  }
  SUBCASE("waits for a restart no longer than the failover_timeout") {
    graph.set_expected(pb::DECODE, true);
    graph.run_for(20min);
    graph.set_sleeping(false);
    graph.run_for(900ms);
    CHECK(result.finish == pb::UNFINISHED);
    graph.run_for(200ms);
    CHECK(fails_with(from_proto(result.error), "'DECODE' has no replica that is ready, after 1000ms"));
  }
  SUBCASE("fails if no planner wakes it") {
    graph.run_for(1min);
    CHECK(fails_with(from_proto(result.error), "the planner has not started one"));
  }
}

}  // namespace dynamo::test
