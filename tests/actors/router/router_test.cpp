#include "../virtual_graph.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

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

}  // namespace dynamo::test
