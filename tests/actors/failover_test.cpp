#include "support/environment.hpp"
#include "transport/error.hpp"
#include "virtual_graph.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

/// Some way into an echo of 200 tokens.
const outcome& start_stream(virtual_graph& graph, sequence_id id = 1) {
  const auto& result = graph.submit(id, counting(200, static_cast<token_id>(id) * 1000));
  graph.run_until([&] { return result.tokens.size() >= 30; });
  return result;
}

}  // namespace

TEST_CASE("a draining worker hands its streams to a peer with their KV, and then leaves") {
  virtual_graph graph{1};
  const auto leaving = graph.add_worker(pb::DECODE, virtual_graph::pool_of(200));
  const auto heir = graph.add_worker(pb::DECODE, virtual_graph::pool_of(200));
  graph.start();
  const auto& result = start_stream(graph);
  REQUIRE(result.prefill.decode_worker() == leaving);
  graph.drain(leaving);
  graph.run_for(1s);
  CHECK(result.tokens == counting(200, 1000));
  CHECK(std::pair{result.moves, result.failovers} == std::pair{1U, 0U});
  CHECK(result.prefill.prefill_worker() == leaving);
  CHECK(result.prefill.decode_worker() == heir);
  CHECK(result.prefill.cached_tokens() == 200);
  CHECK(result.prefill.transferred_blocks() >= 230 / 4);
  CHECK(graph.is_dead(leaving));
  CHECK(graph.is_idle());
}

TEST_CASE("scale-down: with no peer, running and queued work is finished before the worker leaves") {
  virtual_graph graph{1};
  auto narrow = virtual_graph::sim_of(8000);
  narrow.set_max_batch(1);
  const auto last = graph.add_worker(pb::DECODE, narrow);
  graph.start();
  const auto& running = graph.submit(make_sequence(1, counting(10), 12000));  // A minute.
  const auto& queued = graph.submit(make_sequence(2, counting(10), 10));
  graph.run_for(1s);
  graph.drain(last);
  graph.run_for(50s);
  CHECK_FALSE(graph.is_dead(last));
  CHECK(absl::IsUnavailable(from_proto(graph.submit(3, counting(5)).error)));
  graph.run_for(20s);
  CHECK(running.tokens.size() == 12000);
  CHECK(queued.tokens.size() == 10);
  CHECK(graph.is_dead(last));
}

TEST_CASE("a stream stays on a draining worker until its replacement is ready, and then moves") {
  virtual_graph graph{1};
  const auto leaving = graph.add_worker(pb::DECODE, virtual_graph::sim_of(1000));
  graph.start();
  const auto& result = graph.submit(make_sequence(1, counting(10), 1000));
  graph.set_expected(pb::DECODE, true);
  graph.run_for(1s);
  graph.drain(leaving);
  graph.run_for(1s);
  CHECK(result.tokens.size() > 350);
  const auto heir = graph.add_worker(pb::DECODE, virtual_graph::sim_of(1000));
  graph.run_for(700ms);
  CHECK(graph.is_dead(leaving));
  graph.run_for(5s);
  CHECK(result.prefill.decode_worker() == heir);
  const auto& undisturbed = graph.submit(make_sequence(2, counting(10), 1000));
  graph.run_for(10s);
  CHECK(result.tokens == undisturbed.tokens);
}

TEST_CASE("a stream does not wait for a peer that is full, and moves once it has room") {
  virtual_graph graph{1};
  auto narrow = virtual_graph::sim_of(1000);
  narrow.set_max_batch(1);
  const auto leaving = graph.add_worker(pb::DECODE, narrow);
  graph.add_worker(pb::DECODE, narrow);
  graph.start();
  const auto& result = graph.submit(make_sequence(1, counting(10), 2000));
  graph.submit(make_sequence(2, counting(10, 1), 600));
  graph.run_for(100ms);
  graph.drain(leaving);
  graph.run_for(2s);
  CHECK(result.tokens.size() > 350);
  CHECK_FALSE(graph.is_dead(leaving));
  graph.run_for(2s);
  CHECK(graph.is_dead(leaving));
  CHECK(result.moves == 1);
}

TEST_CASE("new work passes over a draining worker even if its pool is the larger") {
  virtual_graph graph{1};
  const auto leaving = graph.add_worker(pb::DECODE, virtual_graph::sim_of(1000));
  const auto smaller = graph.add_worker(pb::DECODE, virtual_graph::sim_of(20));
  graph.start();
  graph.submit(make_sequence(1, counting(10), 2000));
  graph.run_for(100ms);
  graph.drain(leaving);
  graph.run_for(100ms);
  const auto& fresh = graph.submit(make_sequence(2, counting(10), 2000));
  graph.run_for(1s);
  CHECK(fresh.prefill.decode_worker() == smaller);
}

TEST_CASE("a sequence that only a restarting node can hold waits for it") {
  virtual_graph graph{1};
  const auto large = graph.add_worker(pb::DECODE, virtual_graph::pool_of(200));
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(8), {}, "small");
  graph.start();
  const auto& resumed = start_stream(graph);
  graph.set_expected(pb::DECODE, true);
  graph.kill(large);
  graph.run_for(1s);
  const auto& fresh = graph.submit(2, counting(100));
  graph.run_for(1s);
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(200));
  graph.run_for(1s);
  CHECK(resumed.tokens == counting(200, 1000));
  CHECK(fresh.tokens == counting(100));
}

TEST_CASE("a draining router leaves once its queue is empty, and no stream notices") {
  virtual_graph graph{1};
  auto narrow = virtual_graph::sim_of(1000);
  narrow.set_max_batch(1);
  graph.add_worker(pb::DECODE, narrow);
  graph.start();
  graph.submit(make_sequence(1, counting(10), 200));
  const auto& queued = graph.submit(make_sequence(2, counting(10), 200));
  graph.run_for(100ms);
  graph.add_router();
  graph.drain(virtual_graph::router_id);
  graph.run_for(500ms);
  CHECK_FALSE(graph.is_dead(virtual_graph::router_id));
  graph.run_for(1s);
  CHECK(graph.is_dead(virtual_graph::router_id));
  graph.run_for(2s);
  CHECK(queued.tokens.size() == 200);
  CHECK(queued.prefill.routing().router() == virtual_graph::router_id);
}

TEST_CASE("sequences wait for a replica that is expected, but not for ever") {
  for (const bool comes : {true, false}) {
    virtual_graph graph{1};
    const auto only = graph.add_worker(pb::DECODE, virtual_graph::pool_of(200));
    graph.start();
    const auto& resumed = start_stream(graph);
    graph.set_expected(pb::DECODE, true);
    graph.kill(only);
    graph.run_for(1s);
    const auto& fresh = graph.submit(2, counting(9));
    graph.run_for(30s);
    CHECK_FALSE(graph.gateway().can_serve("").ok());
    if (comes)
      graph.add_worker(pb::DECODE, virtual_graph::pool_of(200));
    graph.run_for(31s);
    for (const auto* result : {&resumed, &fresh})
      CHECK((comes ? result->finish == pb::EXHAUSTED : fails_with(from_proto(result->error), "failover_timeout")));
    CHECK((!comes || resumed.tokens == counting(200, 1000)));
  }
}

TEST_CASE("the watchdog fails a worker whose step hangs, and none that is only busy") {
  virtual_graph graph{1};
  auto watched = virtual_graph::sim_of(1000);
  watched.set_step_timeout_ms(200);
  const auto worker = graph.add_worker(pb::DECODE, watched);
  graph.start();
  graph.submit(make_sequence(1, counting(190), 1000));
  graph.run_for(10s);
  CHECK(graph.failures.empty());
  graph.submit(make_sequence(2, counting(250, 1), 1));
  graph.run_for(1s);
  CHECK(fails_with(graph.failures[worker], "step_timeout"));
}

TEST_CASE(
    "a prompt that keeps killing its worker fails, and neither the stream beside it nor the prompt behind it does") {
  virtual_graph graph{1};
  auto watched = virtual_graph::sim_of(2000);
  watched.set_step_timeout_ms(100);
  watched.set_prefill_chunk(256);
  graph.add_worker(pb::DECODE, watched);
  graph.start();
  graph.set_expected(pb::DECODE, true);
  const auto& innocent = graph.submit(make_sequence(1, counting(4), 60));
  graph.run_for(50ms);
  const auto& poison = graph.submit(make_sequence(2, counting(250), 1));
  graph.run_for(50ms);
  const auto& behind = graph.submit(make_sequence(3, counting(4, 1), 2));
  int deaths = 0;
  for (int waits = 0; waits < 500; ++waits) {
    graph.run_for(10ms);
    for (const auto& [id, cause] : std::exchange(graph.failures, {})) {
      ++deaths;
      graph.kill(id);
      graph.add_worker(pb::DECODE, watched);
    }
  }
  CHECK(deaths == 3);
  CHECK(fails_with(from_proto(poison.error), "3 workers have died"));
  CHECK(innocent.tokens.size() == 60);
  CHECK(innocent.failovers == 3);
  CHECK(behind.tokens.size() == 2);
  CHECK(behind.failovers == 2);
}

TEST_CASE("a worker that only the router can reach is passed over") {
  virtual_graph graph{1, virtual_graph::routed_by("round-robin")};
  const auto cut_off = graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
  graph.start();
  graph.set_linked(virtual_graph::gateway_id, cut_off, false);
  for (sequence_id id = 1; id <= 4; ++id) {
    const auto& result = graph.submit(id, counting(9));
    graph.run_for(1s);
    CHECK(result.tokens == counting(9));
  }
}

TEST_CASE("a cancelled sequence whose offer was lost with a link leaves no booking") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    virtual_graph graph{seed};
    const auto prefill = graph.add_worker(pb::PREFILL, virtual_graph::pool_of(64));
    const auto decode = graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
    graph.start();
    graph.set_frozen(prefill, true);
    graph.submit(1, counting(9));
    graph.gateway().cancel(1);
    graph.run_for(0ms);
    graph.set_linked(prefill, decode, false);
    graph.set_frozen(prefill, false);
    graph.run_for(1s);
    CHECK(graph.is_idle());
  }
}

TEST_CASE("a worker that has yet to notice that its link to the gateway is a new one loses no sequence") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    virtual_graph graph{seed};
    const auto worker = graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
    graph.start();
    graph.set_frozen(worker, true);
    graph.set_linked(virtual_graph::gateway_id, worker, false);
    graph.set_linked(virtual_graph::gateway_id, worker, true);
    graph.run_for(0ms);
    const auto& result = graph.submit(1, counting(3));
    graph.run_for(0ms);
    graph.set_frozen(worker, false);
    graph.run_for(1s);
    CHECK(result.tokens == counting(3));
  }
}

TEST_CASE("through deaths, drains and broken links of any replica, every answer is exact and nothing is left held") {
  unsigned failovers = 0;
  unsigned moves = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    auto chosen = virtual_graph::routed_by(std::vector{"cost", "dynamo", "random"}[seed % 3]);
    chosen.gateway.set_max_attempts(100);
    chosen.conditional = seed % 2 == 0;
    virtual_graph graph{seed, chosen};
    auto& random = graph.random;
    const auto add = [&](pb::Role role) {
      auto settings = virtual_graph::pool_of(20 + static_cast<int>(random() % 20));
      settings.set_max_batch(3);
      if (role == pb::STAGE)
        return graph.add_stage();
      return role == pb::ROUTER ? graph.add_router() : graph.add_worker(role, settings);
    };
    const std::vector gateways{virtual_graph::gateway_id, graph.add_gateway()};
    std::vector<std::pair<pb::Role, replica_id>> slots{{pb::ROUTER, virtual_graph::router_id}};
    for (const auto role : {pb::ROUTER, pb::PREFILL, pb::PREFILL, pb::DECODE, pb::DECODE})
      slots.emplace_back(role, add(role));
    if (seed % 4 < 2)
      slots.emplace_back(pb::STAGE, add(pb::STAGE));
    graph.start();
    const auto anyone = [&] {
      return random() % 4 == 0 ? gateways[random() % 2] : slots[random() % slots.size()].second;
    };

    std::map<sequence_id, std::pair<std::vector<token_id>, const outcome*>> expected;
    std::vector<std::pair<replica_id, replica_id>> cuts;
    std::vector<replica_id> drained;
    for (sequence_id id = 1; id <= 40; ++id) {
      const auto prompt = random_prompt(random, 36);
      expected[id] = {prompt, &graph.submit(make_sequence(id, prompt, 37), gateways[id % 2])};
      for (auto events = random() % 80; events > 0; --events)
        graph.step();
      if (const sequence_id victim = id - random() % 3; random() % 6 == 0 && expected.erase(victim) > 0)
        graph.gateway(gateways[victim % 2]).cancel(victim);

      auto& [role, replica] = slots[random() % slots.size()];
      if (const auto fault = random() % 12; fault == 0) {
        graph.kill(std::exchange(replica, add(role)));
      } else if (fault <= 2) {
        graph.drain(drained.emplace_back(std::exchange(replica, add(role))));
      } else if (const std::pair ends{anyone(), anyone()}; fault <= 6 && ends.first != ends.second) {
        graph.set_linked(ends.first, ends.second, false);
        cuts.push_back(ends);
      } else if (fault == 7) {
        graph.run_for(std::chrono::milliseconds{random() % 1500});
      }
      for (; !cuts.empty() && (random() % 3 == 0 || id == 40); cuts.pop_back())
        graph.set_linked(cuts.back().first, cuts.back().second, true);
    }
    graph.run_for(10s);
    for (const auto& [id, pair] : expected) {
      CAPTURE(id);
      const auto& [prompt, result] = pair;
      REQUIRE(result->error.message() == "");
      REQUIRE(result->tokens == prompt);
      REQUIRE(result->finish != pb::UNFINISHED);
      failovers += result->failovers;
      moves += result->moves;
    }
    REQUIRE(graph.is_idle());
    for (const auto id : drained)
      REQUIRE(graph.is_dead(id));
  }
  CHECK(failovers > 50);
  CHECK(moves > 20);
}

}  // namespace dynamo::test
