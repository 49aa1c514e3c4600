#include <cmath>

#include "sim_requests.hpp"
#include "support/environment.hpp"
#include "transport/error.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

namespace {

std::uint32_t overlap_on(const outcome& result, replica_id worker) {
  for (const auto& each : result.prefill.routing().candidates())
    if (each.worker() == worker)
      return each.overlap_blocks();
  FAIL("the worker is no candidate");
  return 0;
}

}  // namespace

TEST_CASE("a burst spreads evenly before any worker has answered") {
  virtual_graph graph{1};
  std::map<replica_id, int> served;
  for (int i = 0; i < 3; ++i)
    served[graph.add_worker(pb::DECODE, virtual_graph::pool_of(64))] = 0;
  graph.start();
  for (const auto& [id, count] : served)
    graph.set_frozen(id, true);
  std::vector<const outcome*> results;
  for (sequence_id id = 1; id <= 9; ++id)
    results.push_back(&graph.submit(id, counting(10)));
  graph.run_for(0ms);
  CHECK(graph.load(virtual_graph::router_id).active_requests() == 9);
  for (const auto& [id, count] : served)
    graph.set_frozen(id, false);
  graph.run_for(0ms);
  for (const auto* result : results)
    ++served[result->prefill.decode_worker()];
  for (const auto& [id, count] : served)
    CHECK(count == 3);
  CHECK(graph.is_idle());
}

TEST_CASE("a pool that is too small for the prompt is passed over") {
  virtual_graph graph{1};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(8));
  const auto large = graph.add_worker(pb::DECODE, virtual_graph::pool_of(200));
  graph.start();
  const auto& result = graph.submit(1, counting(300));
  graph.run_for(0ms);
  CHECK(result.prefill.decode_worker() == large);
}

TEST_CASE("a pool that would cut the output short is passed over") {
  virtual_graph graph{1};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(8));
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(200));
  graph.start();
  for (const sequence_id id : {1, 2}) {
    const auto& result = graph.submit(id, counting(30));
    graph.run_for(0ms);
    CHECK(result.tokens == counting(30));
  }
}

TEST_CASE("policies that look at the cache send a conversation back to its worker, and round-robin does not") {
  for (const std::string policy : {"cost", "dynamo", "product", "round-robin"}) {
    CAPTURE(policy);
    virtual_graph graph{1, virtual_graph::routed_by(policy)};
    add_sims(graph, 4);
    graph.start();
    std::set<replica_id> used;
    for (int turn = 1; turn <= 4; ++turn) {
      const auto& result = ask(graph, make_sequence(turn, question(1, 100 * turn), 2));
      used.insert(result.prefill.decode_worker());
      CHECK(result.prefill.routing().overlap_blocks() * 4 == result.prefill.cached_tokens());
      CHECK(result.prefill.routing().candidates_size() == 4);
    }
    CHECK(used.size() == (policy == "round-robin" ? 4 : 1));
  }
}

TEST_CASE("hot spot: many questions on one long system prompt spread over eight workers") {
  for (const std::string policy : {"cost", "dynamo", "product"}) {
    CAPTURE(policy);
    virtual_graph graph{1, virtual_graph::routed_by(policy)};
    auto roomy = virtual_graph::sim_of(4000);
    roomy.set_max_batch(256);  // So that it is the cost that spreads them, and not a full batch.
    for (int i = 0; i < 8; ++i)
      graph.add_worker(pb::DECODE, roomy);
    graph.start();
    ask(graph, make_sequence(1000, question(1, 400), 2));
    std::vector<const outcome*> results;
    results.reserve(120);
    for (int i = 0; i < 120; ++i)
      results.push_back(&graph.submit(make_sequence(i + 1, question(1, 400, 80, i), 50)));
    graph.run_for(60s);
    std::map<replica_id, int> served;
    for (const auto* result : results)
      ++served[result->prefill.decode_worker()];
    CHECK(served.size() == 8);
    for (const auto& [id, count] : served)
      CHECK(count <= 30);
    CHECK(graph.is_idle());
  }
}

TEST_CASE("choices of one request go where their prompt is being computed") {
  virtual_graph graph{1};
  add_sims(graph, 4);
  graph.start();
  const auto& first = graph.submit(make_sequence(1, question(1, 2000), 2));
  auto sibling = make_sequence(2, question(1, 2000), 2);
  sibling.set_explain_routing(true);
  const auto& second = graph.submit(sibling);
  graph.run_for(10s);
  CHECK(overlap_on(second, first.prefill.decode_worker()) == 499);
}

TEST_CASE("new conversations go to the cache that has room, and not to the one with their greeting") {
  virtual_graph graph{1};
  add_sims(graph, 2, 110);
  graph.start();
  sequence_id id = 0;
  unsigned cached = 0;
  for (int round = 0; round < 2; ++round)
    for (int chat = 0; chat < 4; ++chat)
      cached += ask(graph, make_sequence(++id, question(1, 12, 189, chat), 1)).prefill.cached_tokens() / 200;
  CHECK(cached == 4);
}

TEST_CASE("pulls cost chats that nearly fill the caches neither hits nor time") {
  struct totals {
    double computed = 0;
    double pulled = 0;
    double wait_ms = 0;
  };
  const auto hold_chats = [](unsigned seed, bool pulls, totals& sum) {
    virtual_graph graph{seed};
    auto settings = virtual_graph::sim_of(364);
    settings.set_peer_pull(pulls);
    settings.mutable_sim()->set_prefill_rate(150);
    settings.mutable_sim()->set_step_ms(60);
    settings.mutable_sim()->set_decode_rate(50);
    for (int i = 0; i < 2; ++i)
      graph.add_worker(pb::DECODE, settings);
    graph.start();
    std::mt19937 random{seed};
    std::vector<int> chats = counting(8, 1);
    std::vector<const outcome*> results;
    const auto is_running = [](const outcome* each) { return each->finish == pb::UNFINISHED; };
    for (int turn = 0; turn < 8; ++turn) {
      std::ranges::shuffle(chats, random);
      for (const int chat : chats) {
        graph.run_until([&] { return std::ranges::count_if(results, is_running) < 2; });
        results.push_back(&graph.submit(make_sequence(results.size() + 1, question(chat, 140 + 19 * turn), 6)));
      }
    }
    graph.run_for(10s);
    for (const auto* result : results) {
      const auto& prefill = result->prefill;
      sum.computed += prefill.prompt_tokens() - prefill.cached_tokens();
      sum.pulled += prefill.restored().peer_tokens();
      sum.wait_ms += prefill.wait_ms() + prefill.compute_ms();
    }
  };
  totals with;
  totals without;
  for (unsigned seed = 0; seed < 8; ++seed) {
    hold_chats(seed, true, with);
    hold_chats(seed, false, without);
  }
  CHECK(with.pulled > 0);
  CHECK(with.computed <= 1.05 * without.computed);
  CHECK(with.wait_ms <= 1.05 * without.wait_ms);
}

TEST_CASE("a prefix is pulled to another worker when its holder is busy, and not before") {
  virtual_graph graph{1};
  auto settings = virtual_graph::sim_of(4000);
  settings.set_peer_pull(true);
  for (int i = 0; i < 2; ++i)
    graph.add_worker(pb::DECODE, settings);
  graph.start();
  const auto holder = ask(graph, make_sequence(1, question(1, 801), 2)).prefill.decode_worker();
  CHECK(ask(graph, make_sequence(2, question(1, 801), 2)).prefill.decode_worker() == holder);
  auto burden = make_sequence(3, question(3, 400), 2);
  burden.set_pinned_decode_worker(holder);
  graph.submit(burden);
  const auto& moved = ask(graph, make_sequence(4, question(1, 801), 2)).prefill;
  CHECK(moved.decode_worker() != holder);
  CHECK(moved.restored().peer_tokens() == 800);
}

TEST_CASE("the cost learns from step times which worker is slow") {
  virtual_graph graph{1};
  auto sluggish = virtual_graph::sim_of(4000);
  sluggish.mutable_sim()->set_prefill_rate(100);
  const auto slow = graph.add_worker(pb::DECODE, sluggish);
  graph.add_worker(pb::DECODE, virtual_graph::sim_of(4000));
  graph.start();
  int on_slow = 0;
  for (int i = 1; i <= 12; ++i)
    on_slow += ask(graph, make_sequence(i, question(i, 200), 2)).prefill.decode_worker() == slow ? 1 : 0;
  CHECK(on_slow == 1);
  const auto& result = ask(graph, make_sequence(99, question(99, 300), 2));
  for (const auto& each : result.prefill.routing().candidates())
    CHECK(each.cost() == doctest::Approx{each.worker() == slow ? 3.005 : 0.305}.epsilon(0.1).scale(0));
}

TEST_CASE("decode workers that compute no prompt are calibrated too, and equal ones take turns") {
  virtual_graph graph{1};
  graph.add_worker(pb::PREFILL, virtual_graph::sim_of(4000));
  auto sluggish = virtual_graph::sim_of(4000);
  sluggish.mutable_sim()->set_step_ms(50);
  const auto slow = graph.add_worker(pb::DECODE, sluggish);
  const auto equal = add_sims(graph, 7, 4000);
  graph.start();
  std::map<replica_id, int> served;
  for (int i = 1; i <= 40; ++i)
    ++served[ask(graph, make_sequence(i, question(i, i <= 4 ? 6 : 200), 3)).prefill.decode_worker()];
  CHECK(served[slow] <= 1);
  for (const auto id : equal)
    CHECK(served[id] >= 4);
}

TEST_CASE("a prompt goes where its blocks fit, and waits in the router while they fit nowhere") {
  virtual_graph graph{1};
  const auto workers = add_sims(graph, 2, 500);
  graph.start();
  for (int i = 0; i < 5; ++i) {
    auto running = make_sequence(i + 1, question(i, i == 0 ? 1200 : 8), i == 0 ? 700 : 150);
    running.set_pinned_decode_worker(workers[i == 0 ? 0 : 1]);
    graph.submit(running);
    graph.run_for(i == 0 ? 1500ms : 0ms);
  }
  const auto& fitting = graph.submit(make_sequence(10, question(10, 1000), 20));
  graph.submit(make_sequence(11, question(11, 1100), 1));
  graph.run_for(10ms);
  CHECK(graph.load(virtual_graph::router_id).queued_requests() == 1);
  graph.run_for(20s);
  CHECK(fitting.prefill.decode_worker() == workers[1]);
  CHECK(graph.is_idle());
}

TEST_CASE("a prefill worker is used when a prompt would hold up running streams, and not otherwise") {
  auto chosen = virtual_graph::routed_by();
  chosen.conditional = true;
  virtual_graph graph{1, chosen};
  const auto prefill = graph.add_worker(pb::PREFILL, virtual_graph::sim_of(4000));
  const auto decode = graph.add_worker(pb::DECODE, virtual_graph::sim_of(4000));
  graph.start();
  CHECK(ask(graph, make_sequence(1, question(1, 400), 2)).prefill.prefill_worker() == decode);
  graph.submit(make_sequence(2, question(2, 4), 5000));
  graph.run_for(100ms);
  const auto& cold = ask(graph, make_sequence(3, question(3, 400), 2));
  CHECK(cold.prefill.prefill_worker() == prefill);
  CHECK(cold.prefill.routing().disaggregated_seconds() < cold.prefill.routing().aggregated_seconds());
  CHECK(ask(graph, make_sequence(4, question(1, 404), 2)).prefill.prefill_worker() == decode);
}

TEST_CASE("worker restart: a new life has none of the old one's blocks") {
  virtual_graph graph{1};
  const auto first = add_sims(graph, 1)[0];
  graph.start();
  ask(graph, make_sequence(1, question(1, 100), 2));
  CHECK(overlap_on(ask(graph, make_sequence(2, question(1, 100), 2)), first) == 24);
  graph.kill(first);
  graph.run_for(0ms);
  const auto second = add_sims(graph, 1)[0];  // It gets the same slot, and its event numbers start again.
  graph.run_for(0ms);
  CHECK(overlap_on(ask(graph, make_sequence(3, question(1, 100), 2)), second) == 0);
  CHECK(overlap_on(ask(graph, make_sequence(4, question(1, 100), 2)), second) == 24);
  CHECK(graph.load(virtual_graph::router_id).block_event_gaps() == 0);
}

TEST_CASE("a router that has missed events, or has just started, gets a snapshot") {
  virtual_graph graph{1};
  const auto worker = add_sims(graph, 1)[0];
  graph.start();
  graph.on_status = [](pb::WorkerStatus& status) {
    if (!status.blocks().snapshot())
      status.mutable_blocks()->clear_events();
  };
  ask(graph, make_sequence(1, question(1, 100), 2));
  graph.on_status = {};
  CHECK(overlap_on(ask(graph, make_sequence(2, question(1, 100), 2)), worker) == 24);
  CHECK(graph.load(virtual_graph::router_id).block_event_gaps() == 1);

  graph.kill(virtual_graph::router_id);
  graph.add_router();
  graph.run_for(0ms);
  CHECK(overlap_on(ask(graph, make_sequence(3, question(1, 100), 2)), worker) == 24);
}

TEST_CASE("routers share their views of the caches and of the load") {
  virtual_graph graph{1};
  const auto other_gateway = graph.add_gateway();
  graph.add_router();
  add_sims(graph, 2);
  graph.start();
  const auto& first = ask(graph, make_sequence(1, question(1, 100), 2));
  const auto& second = ask(graph, make_sequence(2, question(1, 100), 2));
  CHECK(first.prefill.routing().router() != second.prefill.routing().router());
  CHECK(second.prefill.cached_tokens() == 96);

  const auto& lasting = graph.submit(make_sequence(3, question(3, 40), 3000), other_gateway);
  graph.run_for(100ms);
  for (int i = 4; i < 8; ++i)
    CHECK(ask(graph, make_sequence(i, question(i, 40), 2)).prefill.decode_worker() != lasting.prefill.decode_worker());
}

TEST_CASE("a salt keeps a prefix out of other tenants' reach in the index") {
  virtual_graph graph{1};
  const auto worker = add_sims(graph, 1)[0];
  graph.start();
  ask(graph, make_sequence(1, question(1, 100), 2));
  auto salted = make_sequence(2, question(1, 100), 2);
  salted.set_cache_salt("tenant");
  CHECK(overlap_on(ask(graph, salted), worker) == 0);
}

TEST_CASE("leaked load: clients that leave while queued, in prefill and in decode leave nothing booked") {
  virtual_graph graph{1, virtual_graph::routed_by("least-loaded")};
  auto narrow = virtual_graph::sim_of(4000);
  narrow.set_max_batch(2);
  graph.add_worker(pb::PREFILL, narrow);
  graph.add_worker(pb::DECODE, narrow);
  graph.start();
  const auto& decoding = graph.submit(make_sequence(1, question(1, 10), 5000));
  graph.run_for(100ms);
  const auto& prefilling = graph.submit(make_sequence(2, question(2, 3000), 5));
  graph.submit(make_sequence(3, question(3, 10), 5));
  graph.run_for(600ms);
  REQUIRE((!decoding.tokens.empty() && prefilling.tokens.empty()));
  REQUIRE(graph.load(virtual_graph::router_id).queued_requests() == 1);
  for (const sequence_id id : {3, 2, 1})
    graph.gateway().cancel(id);
  graph.run_for(1s);
  CHECK(graph.is_idle());
  const auto& next = ask(graph, make_sequence(4, question(4, 10), 1));
  REQUIRE(next.prefill.routing().candidates_size() == 2);
  for (const auto& each : next.prefill.routing().candidates())
    CHECK(each.cost() == 0);
}

TEST_CASE("expected outputs keep long streams apart, so that they end sooner") {
  const auto time_to_end = [](bool hinted) {
    virtual_graph graph{1};
    auto crowded = virtual_graph::sim_of(4000);
    crowded.mutable_sim()->set_decode_rate(200);
    for (int i = 0; i < 2; ++i)
      graph.add_worker(pb::DECODE, crowded);
    graph.start();
    ask(graph, make_sequence(100, question(100, 4), 20));
    const auto started = graph.now();
    std::vector<const outcome*> results;
    for (int id = 1; id <= 4; ++id) {
      const int tokens = id % 2 == 1 ? 200 : 10;
      auto sequence = make_sequence(id, question(id, 4), tokens);
      sequence.mutable_hints()->set_expected_output(hinted ? tokens : 0);
      results.push_back(&graph.submit(sequence));
    }
    for (const auto* result : results)
      graph.run_until([&] { return result->finish != pb::UNFINISHED; });
    return to_milliseconds(graph.now() - started);
  };
  CHECK(time_to_end(true) < 0.8 * time_to_end(false));
}

}  // namespace dynamo::test
