/// The order in which a router serves what waits, and what it refuses.
#include "sim_requests.hpp"
#include "support/environment.hpp"
#include "transport/error.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

TEST_CASE("the queue is served in order, and refuses early when it is full or a wait is too long") {
  auto chosen = virtual_graph::routed_by();
  chosen.router.set_max_queue(2);
  chosen.router.set_queue_timeout_ms(4000);
  virtual_graph graph{1, chosen};
  auto narrow = virtual_graph::sim_of(4000);
  narrow.set_max_batch(1);
  graph.add_worker(pb::DECODE, narrow);
  graph.start();
  std::vector<const outcome*> results;
  for (int i = 1; i <= 3; ++i)
    results.push_back(&graph.submit(make_sequence(i, question(i, 4), 500)));  // 2.6 s each.
  graph.run_for(1500ms);
  const auto refusal = from_proto(ask(graph, make_sequence(4, question(4, 4), 1)).error);
  CHECK(absl::IsResourceExhausted(refusal));
  CHECK(fails_with(refusal, "max_queue"));
  CHECK(retry_after_seconds(refusal) == 2);
  graph.run_for(10s);
  CHECK(results[1]->tokens.size() == 500);
  CHECK(results[1]->prefill.routing().queue_ms() > 2000);
  CHECK(fails_with(from_proto(results[2]->error), "queue_timeout"));
  CHECK(graph.load(virtual_graph::router_id).refused_requests() == 2);
  CHECK(graph.is_idle());
}

TEST_CASE(
    "an urgent sequence passes the queue, takes the place of the newest if it is full, and idle work takes none") {
  auto chosen = virtual_graph::routed_by();
  chosen.router.set_max_queue(2);
  virtual_graph graph{1, chosen};
  auto narrow = virtual_graph::sim_of(4000);
  narrow.set_max_batch(1);
  graph.add_worker(pb::DECODE, narrow);
  graph.start();
  sequence_id id = 0;
  const auto submit = [&](double priority, bool idle = false) -> const outcome& {
    ++id;
    auto sequence = make_sequence(id, question(static_cast<int>(id), 4), 50);
    sequence.mutable_hints()->set_priority(priority);
    sequence.mutable_hints()->set_idle(idle);
    const auto& result = graph.submit(sequence);
    graph.run_for(1ms);
    return result;
  };
  submit(0);
  const auto& older = submit(0);
  const auto& idle = submit(9, /*idle=*/true);
  const auto& newer = submit(std::nan(""));
  const auto& urgent = submit(1);
  CHECK(newer.finish == pb::UNFINISHED);
  const auto& queued = submit(1);
  CHECK(idle.finish == pb::FAILED);
  CHECK(fails_with(from_proto(newer.error), "a more urgent one has taken its place"));
  graph.run_for(5s);
  CHECK(urgent.prefill.routing().queue_ms() == 0);
  CHECK(queued.prefill.routing().queue_ms() < older.prefill.routing().queue_ms());
  CHECK(older.tokens.size() == 50);
  CHECK(graph.load(virtual_graph::router_id).refused_requests() == 1);
  CHECK(submit(0, /*idle=*/true).finish != pb::FAILED);
  CHECK(graph.load(virtual_graph::router_id).active_requests() == 0);
  graph.run_for(5s);
  CHECK(graph.is_idle());
}

TEST_CASE("an ordinary sequence is served while ever more urgent ones keep its worker overbooked") {
  virtual_graph graph{1};
  auto narrow = virtual_graph::sim_of(4000);
  narrow.set_max_batch(2);
  graph.add_worker(pb::DECODE, narrow);
  graph.start();
  const outcome* ordinary = nullptr;
  for (int id = 1; id <= 300 && (ordinary == nullptr || ordinary->finish == pb::UNFINISHED); ++id) {
    auto sequence = make_sequence(id, question(id % 100, 4), 30);
    sequence.mutable_hints()->set_priority(id == 4 ? 0 : id);
    const auto& result = graph.submit(sequence);
    ordinary = id == 4 ? &result : ordinary;
    graph.run_for(id < 4 ? 0ms : 50ms);
  }
  CHECK(ordinary->tokens.size() == 30);
}

TEST_CASE("the choices of a request go to one router, and are not refused once the first is taken") {
  auto chosen = virtual_graph::routed_by();
  chosen.router.set_max_queue(0);
  chosen.router.set_queue_timeout_ms(100);
  virtual_graph graph{1, chosen};
  graph.add_router();
  auto narrow = virtual_graph::sim_of(4000);
  narrow.set_max_batch(1);
  graph.add_worker(pb::DECODE, narrow);
  graph.start();
  std::vector<outcome> results(3);
  std::vector<dispatcher::submission> choices;
  choices.reserve(results.size());
  for (auto& result : results)
    choices.push_back(
        {make_sequence(choices.size() + 1, question(1, 4), 100), [&](const auto& update) { result.add(update); }});
  REQUIRE(graph.gateway().submit(choices).ok());
  graph.run_for(5s);
  for (const auto& result : results) {
    CHECK(result.tokens.size() == 100);
    CHECK(result.prefill.routing().router() == results[0].prefill.routing().router());
  }
}

TEST_CASE("pins are obeyed, and one that waits for its worker holds up no other request") {
  auto chosen = virtual_graph::routed_by();
  chosen.conditional = true;
  virtual_graph graph{1, chosen};
  auto narrow = virtual_graph::sim_of(4000);
  narrow.set_max_batch(1);
  graph.add_worker(pb::PREFILL, narrow);
  const auto prefill = graph.add_worker(pb::PREFILL, narrow);
  graph.add_worker(pb::DECODE, narrow);
  const auto decode = graph.add_worker(pb::DECODE, narrow);
  graph.start();
  const auto pinned = [](sequence_id id, replica_id first, replica_id second, int tokens = 2) {
    auto sequence = make_sequence(id, question(static_cast<int>(id), 20), tokens);
    sequence.set_pinned_prefill_worker(first);
    sequence.set_pinned_decode_worker(second);
    return sequence;
  };
  const auto& both = ask(graph, pinned(1, prefill, decode)).prefill;
  CHECK(std::pair{both.prefill_worker(), both.decode_worker()} == std::pair{prefill, decode});
  const auto& one = ask(graph, pinned(2, decode, decode)).prefill;
  CHECK(std::pair{one.prefill_worker(), one.decode_worker()} == std::pair{decode, decode});
  CHECK(fails_with(from_proto(ask(graph, pinned(3, 0, 12345)).error), "has none with that id"));
  CHECK(fails_with(from_proto(ask(graph, pinned(4, 0, prefill)).error), "not a decode worker"));

  const auto& running = graph.submit(pinned(5, 0, decode, 1000));
  const auto& waiting = graph.submit(pinned(6, 0, decode));
  CHECK(ask(graph, pinned(7, 0, 0)).tokens.size() == 2);
  CHECK(waiting.tokens.empty());
  graph.kill(decode);
  graph.run_for(20s);
  CHECK(running.tokens.size() == 1000);
  CHECK(waiting.tokens.size() == 2);
}

TEST_CASE("each model is served by its own workers, and one that has none does not stop another") {
  virtual_graph graph{1};
  const auto first = graph.add_worker(pb::DECODE, virtual_graph::sim_of(100), "first");
  const auto second = graph.add_worker(pb::DECODE, virtual_graph::sim_of(100), "second");
  graph.start();
  sequence_id id = 0;
  const auto ask_model = [&](const std::string& model) {
    auto sequence = make_sequence(++id, question(1, 20), 2);
    sequence.set_model(model);
    return ask(graph, sequence);
  };
  CHECK(ask_model("first").prefill.decode_worker() == first);
  CHECK(ask_model("second").prefill.decode_worker() == second);
  graph.kill(first);
  graph.run_for(0ms);
  CHECK(absl::IsUnavailable(from_proto(ask_model("first").error)));
  CHECK(ask_model("second").tokens.size() == 2);
}

}  // namespace dynamo::test
