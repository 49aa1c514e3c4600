#include <functional>
#include <thread>

#include "../virtual_graph.hpp"
#include "support/environment.hpp"
#include "transport/error.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

namespace {

virtual_graph::options limited_to(unsigned sequences) {
  auto chosen = virtual_graph::routed_by();
  chosen.gateway.set_max_sequences(sequences);
  return chosen;
}

/// Ten minutes of work for a sim worker.
const outcome& submit_idle(virtual_graph& graph, sequence_id id) {
  auto sequence = make_sequence(id, counting(10), 120'000);
  sequence.mutable_hints()->set_idle(true);
  return graph.submit(sequence);
}

}  // namespace

TEST_CASE("a paused reader stops its worker within the credit window") {
  virtual_graph graph{1};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(300));
  graph.start();
  const auto& result = graph.submit(1, counting(500));
  graph.gateway().set_paused(1, true);
  graph.run_for(1s);
  CHECK(result.tokens.size() == sequence_tracker::credit_window);
  graph.gateway().set_paused(1, false);
  graph.run_for(0ms);
  CHECK(result.tokens == counting(500));
}

TEST_CASE("a wait for a topology ends at its deadline or with a stop") {
  virtual_graph graph{1};
  graph.start();
  const auto never = [](const topology&) { return false; };
  const auto distant = std::chrono::steady_clock::now() + 1h;
  CHECK(graph.gateway().await(std::not_fn(never), distant, {}));
  CHECK_FALSE(graph.gateway().await(never, std::chrono::steady_clock::now() + 1ms, {}));
  const std::jthread waiter{
      [&](const std::stop_token& stop) { CHECK_FALSE(graph.gateway().await(never, distant, stop)); }};
}

TEST_CASE("sequences past the limit are refused at once") {
  virtual_graph graph{1, limited_to(2)};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
  graph.start();
  graph.submit(1, counting(5));
  graph.submit(2, counting(5));
  CHECK(fails_with(from_proto(graph.submit(3, counting(5)).error), "max_sequences"));
  graph.run_for(0ms);
  const auto& later = graph.submit(4, counting(5));
  graph.run_for(0ms);
  CHECK(later.tokens == counting(5));
}

TEST_CASE("a sequence's place is free by the time of its last update") {
  virtual_graph graph{1, limited_to(1)};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
  graph.start();
  const outcome* next = nullptr;
  const auto on_update = [&](const pb::SequenceUpdate& update) {
    if (update.finish() != pb::UNFINISHED)
      next = &graph.submit(2, counting(5));
  };
  REQUIRE(graph.gateway().submit({{make_sequence(1, counting(5)), on_update}}).ok());
  graph.run_for(0ms);
  REQUIRE(next != nullptr);
  CHECK(next->tokens == counting(5));

  graph.submit(3, counting(5));
  graph.gateway().cancel(3);
  CHECK(graph.submit(4, counting(5)).finish == pb::UNFINISHED);
}

TEST_CASE("a request is admitted with all its choices or none") {
  virtual_graph graph{1, limited_to(2)};
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(4));
  graph.start();
  const auto choice = [](sequence_id id, int length) {
    return dispatcher::submission{make_sequence(id, counting(length)), [](const auto&) { FAIL("it has started"); }};
  };
  CHECK(fails_with(graph.gateway().submit({choice(1, 5), choice(2, 17)}), "KV pool holds only 16"));
  graph.submit(3, counting(5));
  CHECK(absl::IsResourceExhausted(graph.gateway().submit({choice(4, 5), choice(5, 5)})));
  graph.run_for(0ms);
  CHECK(graph.is_idle());
}

TEST_CASE("a stream outlives its worker while there is another, up to a limit") {
  for (const int workers : {1, 2, 5}) {
    virtual_graph graph{1};
    for (int i = 0; i < workers; ++i)
      graph.add_worker(pb::DECODE, virtual_graph::pool_of(300));
    graph.start();
    const auto& result = graph.submit(1, counting(500));
    for (int deaths = 0; deaths < std::min(workers, 3); ++deaths) {
      graph.run_until([&] { return std::ssize(result.tokens) >= 100 * (deaths + 1); });
      graph.kill(result.prefill.decode_worker());
    }
    graph.run_for(1s);
    CHECK(result.tokens == counting(static_cast<int>(result.tokens.size())));
    CHECK(fails_with(from_proto(result.error), workers == 5 ? "3 workers have died" : "no other can take over"));
    CHECK(graph.gateway().can_serve("").ok() == (workers == 5));
    CHECK(graph.is_idle());
  }
}

TEST_CASE("idle sequences have places and a lifetime of their own") {
  virtual_graph graph{1, limited_to(1)};
  const auto worker = graph.add_worker(pb::DECODE, virtual_graph::sim_of(4000));
  graph.start();
  graph.set_frozen(worker, true);
  const auto& first = submit_idle(graph, 100);
  for (sequence_id id = 1; id < gateway_node::max_idle_sequences; ++id)
    CHECK(submit_idle(graph, 100 + id).finish == pb::UNFINISHED);
  CHECK(absl::IsResourceExhausted(from_proto(submit_idle(graph, 1).error)));
  const auto& real = graph.submit(make_sequence(2, counting(5), 3));
  CHECK(graph.load(virtual_graph::gateway_id).active_requests() == 1);

  graph.run_for(sequence_tracker::idle_lifetime + 1ms);
  CHECK(absl::IsDeadlineExceeded(from_proto(first.error)));
  graph.set_frozen(worker, false);
  graph.run_for(1s);
  CHECK(real.finish == pb::LENGTH);
  CHECK(graph.is_idle());
  CHECK(submit_idle(graph, 3).finish == pb::UNFINISHED);
}

TEST_CASE("an idle sequence is not sent again, and holds up no drain") {
  for (const int workers : {1, 2}) {
    for (const bool dies : {false, true}) {
      virtual_graph graph{1};
      for (int i = 0; i < workers; ++i)
        graph.add_worker(pb::DECODE, virtual_graph::sim_of(4000));
      graph.start();
      const auto& result = submit_idle(graph, 1);
      graph.run_until([&] { return !result.tokens.empty(); });
      const auto worker = result.prefill.decode_worker();
      if (dies)
        graph.kill(worker);
      else
        graph.drain(worker);
      graph.run_for(1s);
      CHECK(absl::IsUnavailable(from_proto(result.error)));
      CHECK(graph.is_dead(worker));
      CHECK(graph.is_idle());
    }
  }
}

TEST_CASE("idle sequences between requests do not send all of those one way") {
  virtual_graph graph{1};
  graph.add_router();
  graph.add_worker(pb::DECODE, virtual_graph::sim_of(4000));
  graph.start();
  const auto& first = graph.submit(1, counting(5));
  submit_idle(graph, 2);
  const auto& second = graph.submit(3, counting(5));
  graph.run_for(1s);
  CHECK(first.prefill.routing().router() != second.prefill.routing().router());
}

}  // namespace dynamo::test
