#include "../virtual_graph.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t block_bytes = 4096;

struct disaggregated : virtual_graph {
  explicit disaggregated(int prefill_blocks = 64, int decode_blocks = 64)
      : virtual_graph{1},
        prefill{add_worker(pb::PREFILL, pool_of(prefill_blocks))},
        decode{add_worker(pb::DECODE, pool_of(decode_blocks))} {
    start();
  }

  /// Stops with the whole prompt computed and none of it read.
  const outcome& submit_and_stall(sequence_id id, const std::vector<token_id>& prompt) {
    reads_stall = true;
    const auto& result = submit(id, prompt);
    run_for(0ms);
    REQUIRE(load(prefill).used_blocks() > 0);
    REQUIRE(result.tokens.empty());
    return result;
  }

  replica_id prefill;
  replica_id decode;
};

}  // namespace

TEST_CASE("decode reads only the blocks that it lacks") {
  disaggregated graph;
  const auto& first = graph.submit(1, counting(23));
  graph.run_for(0ms);
  CHECK(first.tokens == counting(23));
  CHECK(first.prefill.prefill_worker() == graph.prefill);
  CHECK(first.prefill.decode_worker() == graph.decode);
  CHECK(graph.bytes_read == 6 * block_bytes);

  const auto& longer = graph.submit(2, counting(31));
  graph.run_for(0ms);
  CHECK(longer.tokens == counting(31));
  CHECK(longer.prefill.cached_tokens() == 20);
  CHECK(longer.prefill.transferred_blocks() == 3);

  const auto& known = graph.submit(3, counting(21));
  graph.run_for(0ms);
  CHECK(known.tokens == counting(21));
  CHECK(graph.bytes_read == 9 * block_bytes);
  CHECK(graph.is_idle());
}

TEST_CASE("prompts that arrive together fetch and hold their common prefix once") {
  disaggregated graph;
  std::vector<const outcome*> results;
  for (const sequence_id id : {1, 2, 3, 4})
    results.push_back(&graph.submit(id, counting(42)));
  graph.run_for(0ms);
  for (const auto* result : results)
    CHECK(result->tokens == counting(42));
  CHECK(graph.bytes_read == (10 + 4) * block_bytes);
}

TEST_CASE("a sequence that has reached decode outlives the only prefill worker") {
  disaggregated graph;
  const auto& reached = graph.submit_and_stall(1, counting(20));
  graph.set_frozen(graph.prefill, true);
  const auto& stranded = graph.submit(2, counting(20, 100));
  graph.run_for(0ms);
  graph.kill(graph.prefill);
  graph.run_for(0ms);
  CHECK(reached.tokens == counting(20));
  CHECK(stranded.error.message().find("no other can take over: the node 'PREFILL'") != std::string::npos);
  CHECK(graph.is_idle());
}

TEST_CASE("a sequence that has outgrown the prefill pool resumes on a decode worker alone") {
  virtual_graph graph{1};
  graph.add_worker(pb::PREFILL, virtual_graph::pool_of(8));
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
  graph.start();
  const auto& result = graph.submit(1, counting(30));
  graph.run_until([&] { return result.tokens.size() >= 10; });
  graph.kill(result.prefill.decode_worker());
  graph.run_for(0ms);
  CHECK(result.tokens == counting(30));
  CHECK(graph.is_idle());
}

TEST_CASE("chunks cross while prefill computes the next") {
  disaggregated graph;
  graph.submit(1, counting(120));
  graph.run_until([&] { return graph.bytes_read > 0; });
  graph.gateway().cancel(1);
  graph.run_for(0ms);
  CHECK(graph.load(graph.prefill).cached_blocks() < 29);
  CHECK(graph.is_idle());
}

TEST_CASE("a pool that is too small for the prompt says so, on either side") {
  for (const bool at_prefill : {true, false}) {
    disaggregated graph{at_prefill ? 4 : 64, at_prefill ? 64 : 4};
    const auto& result = graph.submit(1, counting(17));
    graph.run_for(0ms);
    CHECK(result.error.message().find("kv_cache") != std::string::npos);
    CHECK(graph.is_idle());
  }
}

TEST_CASE("a client that cancels between prefill and transfer frees prefill at once") {
  disaggregated graph;
  graph.submit_and_stall(1, counting(20));
  graph.gateway().cancel(1);
  graph.run_for(0ms);
  CHECK(graph.load(graph.prefill).used_blocks() == 0);
  // The reads may still land, so their blocks are not reused yet.
  CHECK(graph.load(graph.decode).used_blocks() == 5);
  graph.run_for(2 * virtual_graph::lease);
  CHECK(graph.is_idle());
}

TEST_CASE("a stalled transfer is given up at its deadline, and decode computes the prompt") {
  disaggregated graph;
  const auto& result = graph.submit_and_stall(1, counting(20));
  graph.run_for(2 * virtual_graph::lease);
  CHECK(result.tokens == counting(20));
  CHECK(result.prefill.prefill_worker() == graph.decode);
  CHECK(graph.is_idle());
}

TEST_CASE("a lease lapses when decode freezes, and what it reads afterwards does not count") {
  virtual_graph graph{1};
  const auto prefill = graph.add_worker(pb::PREFILL, virtual_graph::pool_of(6));
  auto patient = virtual_graph::pool_of(64);
  patient.set_kv_lease_ms(100000);
  const auto frozen = graph.add_worker(pb::DECODE, patient);
  graph.add_worker(pb::DECODE, patient);
  graph.start();
  graph.reads_stall = true;
  const auto& result = graph.submit(1, counting(20));
  graph.run_for(0ms);
  REQUIRE(graph.load(frozen).used_blocks() == 5);
  graph.set_frozen(frozen, true);
  graph.reads_stall = false;
  graph.run_for(virtual_graph::lease / 2);
  CHECK(graph.load(prefill).used_blocks() == 5);
  graph.run_for(virtual_graph::lease);
  CHECK(graph.load(prefill).used_blocks() == 0);

  const auto& overwriting = graph.submit(2, counting(24, 500));
  graph.run_for(0ms);
  CHECK(overwriting.tokens == counting(24, 500));
  graph.set_frozen(frozen, false);
  graph.run_for(0ms);
  CHECK(result.tokens == counting(20));
  CHECK(graph.is_idle());
}

TEST_CASE("a live decode keeps its lease for as long as it is busy") {
  virtual_graph graph{1};
  const auto prefill = graph.add_worker(pb::PREFILL, virtual_graph::pool_of(64));
  auto patient = virtual_graph::pool_of(64);
  patient.set_kv_lease_ms(100000);
  graph.add_worker(pb::DECODE, patient);
  graph.start();
  graph.reads_stall = true;
  const auto& result = graph.submit(1, counting(20));
  graph.run_for(10 * virtual_graph::lease);
  graph.reads_stall = false;
  graph.run_for(0ms);
  CHECK(result.tokens == counting(20));
  CHECK(result.prefill.prefill_worker() == prefill);
}

TEST_CASE("a peer with another layout is refused at the handshake, and the others are served") {
  virtual_graph graph{1};
  graph.add_worker(pb::PREFILL, virtual_graph::pool_of(64));
  const auto odd_prefill = graph.add_worker(pb::PREFILL, virtual_graph::pool_of(64, 16));
  graph.add_worker(pb::DECODE, virtual_graph::pool_of(64, 8));
  const auto decode = graph.add_worker(pb::DECODE, virtual_graph::pool_of(64));
  graph.start();
  CHECK(graph.failures.size() == 1);
  CHECK(fails_with(graph.failures[odd_prefill], "prefill has block_size 16, and decode has 8"));
  for (const sequence_id id : {1, 2, 3}) {
    const auto& result = graph.submit(id, counting(20));
    graph.run_for(0ms);
    CHECK(result.tokens == counting(20));
    CHECK(result.prefill.decode_worker() == decode);
  }

  pb::KvFormat tuned;
  tuned.set_weights("tuned");
  CHECK(fails_with(check_same_format({}, tuned), "weights"));
}

TEST_CASE("a peer with another dtype is refused at the handshake, and the output is a single worker's") {
  auto wide = virtual_graph::sim_of(64);
  wide.set_kv_dtype("f32");
  virtual_graph mixed{1};
  mixed.add_worker(pb::PREFILL, virtual_graph::sim_of(64));
  mixed.add_worker(pb::DECODE, wide);
  const auto decode = mixed.add_worker(pb::DECODE, virtual_graph::sim_of(64));
  mixed.start();
  virtual_graph single{1};
  single.add_worker(pb::DECODE, virtual_graph::sim_of(64));
  single.start();
  for (const sequence_id id : {1, 2, 3}) {
    const auto& result = mixed.submit(id, counting(20, static_cast<token_id>(id)));
    const auto& alone = single.submit(id, counting(20, static_cast<token_id>(id)));
    mixed.run_for(1s);
    single.run_for(1s);
    CHECK(result.prefill.decode_worker() == decode);
    CHECK(result.tokens == alone.tokens);
  }

  virtual_graph unmatched{1};
  const auto prefill = unmatched.add_worker(pb::PREFILL, wide);
  unmatched.add_worker(pb::DECODE, virtual_graph::sim_of(64));
  unmatched.start();
  CHECK(fails_with(unmatched.failures[prefill], "prefill has kv_dtype f32, and decode has f16"));
}

TEST_CASE("through cancellations, freezes, deaths and small pools every answer is exact and nothing is left held") {
  int transferred = 0;
  int recomputed = 0;
  for (unsigned seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    virtual_graph graph{seed};
    auto& random = graph.random;
    std::vector<replica_id> workers;
    for (const auto role : {pb::PREFILL, pb::DECODE, pb::PREFILL, pb::DECODE})
      workers.push_back(graph.add_worker(role, virtual_graph::pool_of(16 + static_cast<int>(random() % 20))));
    graph.start();

    std::map<sequence_id, std::pair<std::vector<token_id>, const outcome*>> expected;
    for (sequence_id id = 1; id <= 30; ++id) {
      const auto prompt = random_prompt(random, 30);
      expected[id] = {prompt, &graph.submit(id, prompt)};
      for (auto events = random() % 60; events > 0; --events)
        graph.step();
      if (const sequence_id victim = id - random() % 3; random() % 3 == 0 && expected.erase(victim) > 0)
        graph.gateway().cancel(victim);
      if (const auto victim = workers[random() % 4]; random() % 10 == 0) {
        graph.set_frozen(victim, true);
        graph.run_for(std::chrono::milliseconds{random() % 2000});
        graph.set_frozen(victim, false);
      }
      if (seed % 2 == 1 && id % 12 == 0)
        graph.kill(workers[(id / 12 + seed / 2) % 2]);
    }
    graph.run_for(3 * virtual_graph::lease);
    for (const auto& [id, pair] : expected) {
      const auto& [prompt, result] = pair;
      REQUIRE(result->error.message() == "");
      REQUIRE(result->tokens == prompt);
      ++(result->prefill.prefill_worker() == result->prefill.decode_worker() ? recomputed : transferred);
    }
    REQUIRE(graph.is_idle());
  }
  CHECK(transferred > 100);
  CHECK(recomputed > 0);
}

}  // namespace dynamo::test
