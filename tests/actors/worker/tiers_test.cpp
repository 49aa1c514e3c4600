#include "../virtual_graph.hpp"
#include "support/captured_log.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t block_bytes = 4096;

struct tier_blocks {
  int host = 0;
  int disk = 0;
  int object = 0;
};

pb::WorkerSettings with_tiers(pb::WorkerSettings settings, const tier_blocks& blocks) {
  settings.mutable_tiers()->set_host_bytes(blocks.host * block_bytes);
  settings.mutable_tiers()->set_disk_bytes(blocks.disk * block_bytes);
  settings.mutable_tiers()->set_object_bytes(blocks.object * block_bytes);
  settings.set_peer_pull(true);
  return settings;
}

/// Two workers whose devices hold one answer to `prompt` and no more.
struct two_workers {
  explicit two_workers(const tier_blocks& blocks = {})
      : first{graph.add_worker(pb::DECODE, with_tiers(virtual_graph::pool_of(24), blocks))},
        second{graph.add_worker(pb::DECODE, with_tiers(virtual_graph::pool_of(24), blocks))} {
    graph.start();
  }

  const outcome& start(pb::Sequence sequence, replica_id worker) {
    sequence.set_id(++last_id);
    sequence.set_pinned_decode_worker(worker);
    return graph.submit(std::move(sequence));
  }

  /// Checks the echo, which is wrong if any block is.
  pb::Prefill ask(const pb::Sequence& sequence, replica_id worker) {
    const auto& result = start(sequence, worker);
    graph.run_until([&] { return result.finish != pb::UNFINISHED; });
    CHECK(std::ranges::equal(result.tokens, sequence.prompt()));
    graph.run_for(0ms);
    return result.prefill;
  }

  void flood(replica_id worker, int prompts = 2) {
    for (int index = 0; index < prompts; ++index)
      ask(make_sequence(0, counting(45, 1000 * static_cast<token_id>(last_id + 1))), worker);
  }

  pb::TierLoad tier(replica_id worker, pb::Tier which) {
    const auto load = graph.load(worker);
    for (const auto& row : load.tiers())
      if (row.tier() == which)
        return row;
    return {};
  }

  pb::Sequence pinned(std::chrono::milliseconds ttl, token_id start = 0) const {
    auto sequence = make_sequence(0, counting(prompt.prompt_size(), start));
    sequence.mutable_hints()->set_pin_ms(ttl.count());
    return sequence;
  }

  virtual_graph graph{1};
  replica_id first;
  replica_id second;
  sequence_id last_id = 0;
  pb::Sequence prompt = make_sequence(0, counting(41));
};

}  // namespace

TEST_CASE("an evicted prefix comes back from the nearest tier that has it, but not under another salt") {
  for (const auto& [blocks, tier] : {std::pair{tier_blocks{.host = 200, .disk = 200}, pb::HOST},
                                     {{.host = 16, .disk = 200, .object = 200}, pb::DISK},
                                     {{.host = 16, .object = 200}, pb::OBJECT}}) {
    CAPTURE(tier);
    two_workers rig{blocks};
    CHECK(rig.ask(rig.prompt, rig.first).cached_tokens() == 0);
    rig.flood(rig.first);
    auto salted = rig.prompt;
    salted.set_cache_salt("tenant");
    CHECK(rig.ask(salted, rig.first).cached_tokens() == 0);
    rig.flood(rig.first);

    const auto record = rig.ask(rig.prompt, rig.first);
    CHECK(record.cached_tokens() == 40);
    CHECK(record.restored().host_tokens() == (tier == pb::HOST ? 40 : 0));
    CHECK(record.restored().disk_tokens() == (tier == pb::DISK ? 40 : 0));
    CHECK(record.restored().object_tokens() == (tier == pb::OBJECT ? 40 : 0));
    CHECK(rig.tier(rig.first, tier).restored_blocks() == 10);
    CHECK(rig.graph.is_idle());
  }
}

TEST_CASE("prompts that arrive together restore their common prefix once") {
  two_workers rig{{.host = 200}};
  rig.ask(rig.prompt, rig.first);
  rig.flood(rig.first);
  rig.prompt.mutable_stop()->set_max_tokens(2);
  const std::vector results{&rig.start(rig.prompt, rig.first), &rig.start(rig.prompt, rig.first),
                            &rig.start(rig.prompt, rig.first)};
  rig.graph.run_for(0ms);
  for (const auto* result : results)
    CHECK(result->prefill.cached_tokens() == 40);
  CHECK(rig.tier(rig.first, pb::HOST).restored_blocks() == 10);
}

TEST_CASE("workers share the object store, and write to it only what it lacks") {
  two_workers rig{{.object = 200}};
  rig.ask(rig.prompt, rig.first);
  rig.graph.kill(rig.first);
  rig.graph.run_for(0ms);
  CHECK(rig.ask(rig.prompt, rig.second).restored().object_tokens() == 40);
  CHECK(rig.tier(rig.second, pb::OBJECT).written_blocks() == 0);
}

TEST_CASE("a store that hangs or fails is a miss and one line, and is used again once it works") {
  for (const bool hangs : {true, false}) {
    for (const auto& blocks : {tier_blocks{.host = 16, .disk = 400}, {.host = 16, .object = 400}}) {
      const captured_log log;
      two_workers rig{blocks};
      rig.ask(rig.prompt, rig.first);
      rig.flood(rig.first);
      rig.graph.tiers.set_stalled(hangs);
      rig.graph.tiers.fault = hangs ? absl::OkStatus() : absl::UnavailableError("no room");
      const auto began = rig.graph.now();
      for (int round = 0; round < 3; ++round) {
        CHECK(rig.ask(rig.prompt, rig.first).cached_tokens() == 0);
        rig.flood(rig.first);
      }
      CHECK(rig.graph.now() - began < 1100ms);
      CHECK(rig.graph.is_idle());
      rig.graph.tiers.fault = absl::OkStatus();
      rig.graph.tiers.set_stalled(false);
      rig.graph.run_for(2s);
      rig.flood(rig.first);
      CHECK(rig.ask(rig.prompt, rig.first).cached_tokens() == 40);
      CHECK(log.count("is failing") == 1);
      CHECK(log.count("works again") == 1);
      CHECK(log.lines().size() == 2);
    }
  }
}

TEST_CASE("a prefix is pulled from whichever tier of a peer holds it") {
  for (const auto& blocks : {tier_blocks{}, {.host = 200}, {.host = 16, .disk = 200}}) {
    two_workers rig{blocks};
    rig.ask(rig.prompt, rig.first);
    if (blocks.host > 0)
      rig.flood(rig.first);
    CHECK(rig.ask(rig.prompt, rig.second).restored().peer_tokens() == 40);
    CHECK(rig.graph.bytes_read == 10 * block_bytes);
  }
}

TEST_CASE("what a peer has overwritten during a pull does not count") {
  two_workers rig;
  rig.ask(rig.prompt, rig.first);
  rig.graph.reads_stall = true;
  const auto& result = rig.start(rig.prompt, rig.second);
  rig.graph.run_for(0ms);
  rig.flood(rig.first);
  rig.graph.reads_stall = false;
  rig.graph.run_for(0ms);
  CHECK(rig.graph.bytes_read == 10 * block_bytes);
  CHECK(result.prefill.restored().peer_tokens() < 40);
  CHECK(result.tokens == counting(41));
}

TEST_CASE("a peer that freezes, stalls or dies is a miss and one line, and others are served meanwhile") {
  for (int fault = 0; fault < 3; ++fault) {
    CAPTURE(fault);
    const captured_log log{log_format::text, spdlog::level::warn};
    two_workers rig;
    rig.ask(rig.prompt, rig.first);
    rig.graph.set_frozen(rig.first, fault == 0);
    rig.graph.reads_stall = fault > 0;
    const auto& result = rig.start(rig.prompt, rig.second);
    const auto& other = rig.start(make_sequence(0, counting(5, 900)), rig.second);
    rig.graph.run_for(500ms);
    CHECK(result.tokens.empty());
    CHECK(other.tokens == counting(5, 900));
    if (fault == 2)
      rig.graph.kill(rig.first);
    rig.graph.run_for(700ms);
    CHECK(result.tokens == counting(41));
    CHECK(rig.tier(rig.second, pb::PEER).failures() == 1);
    CHECK(log.count("cannot be pulled") == 1);
  }
}

TEST_CASE("a source that has proved slower than computing is passed over, and tried again later") {
  for (const bool slow : {false, true}) {
    virtual_graph graph{1};
    auto settings = with_tiers(virtual_graph::sim_of(110), {.host = 8, .disk = 2000});
    settings.mutable_sim()->set_transfer_rate(slow ? 2 << 20 : 1 << 30);  // The disk takes 4 ms for a token, or none.
    graph.add_worker(pb::DECODE, settings);
    graph.start();
    sequence_id id = 0;
    const auto restored_after_flood = [&] {
      const outcome* result = nullptr;
      for (const token_id first : {100, 0}) {
        std::vector<token_id> prompt(401, first);
        result = &graph.submit(make_sequence(++id, prompt, 1));
        graph.run_for(4s);
      }
      return result->prefill.restored().disk_tokens();
    };
    restored_after_flood();
    const auto restored = [&] { return graph.load(3).tiers(1).restored_blocks(); };
    const auto tried = restored_after_flood();
    CHECK(tried > 0);
    CHECK((tried > 300) == !slow);
    const auto before = restored();
    graph.run_for(30s);
    restored_after_flood();
    CHECK(restored() > before);
  }
}

TEST_CASE("a pin outlasts a flood until its time is up, and a hit renews it") {
  for (const auto& blocks : {tier_blocks{}, {.host = 24}}) {
    two_workers rig{blocks};
    const auto granted = rig.ask(rig.pinned(60s), rig.first).pin();
    CHECK(granted.tokens() == 40);
    CHECK(granted.ttl_ms() == 60000);
    CHECK(!granted.over_quota());
    for (int round = 0; round < 3; ++round) {
      rig.flood(rig.first, 4);
      rig.graph.run_for(59s);
      CHECK(rig.graph.load(rig.first).pinned_blocks() == 10);
      CHECK(rig.ask(rig.prompt, rig.first).cached_tokens() == 40);
    }
    CHECK(rig.tier(rig.first, pb::HOST).restored_blocks() > 0);
    rig.graph.run_for(61s);
    CHECK(rig.graph.load(rig.first).pinned_blocks() == 0);
    CHECK(rig.ask(rig.pinned(60s, 500), rig.first).pin().tokens() == 40);
  }
}

TEST_CASE("a pull renews the pins that it meets") {
  two_workers rig;
  rig.ask(rig.pinned(60s), rig.first);
  rig.graph.run_for(50s);
  CHECK(rig.ask(rig.prompt, rig.second).restored().peer_tokens() == 40);
  rig.graph.run_for(50s);
  CHECK(rig.graph.load(rig.first).pinned_blocks() == 10);
}

TEST_CASE("a burst that queues at a disk does not make it look slower than computing") {
  virtual_graph graph{1};
  auto settings = with_tiers(virtual_graph::sim_of(900), {.host = 128, .disk = 4000});
  settings.mutable_sim()->set_transfer_rate(24 << 20);  // The disk takes a third of the time that computing does.
  settings.set_max_batch(16);
  settings.set_eviction(pb::LRU);
  graph.add_worker(pb::DECODE, settings);
  graph.start();
  std::vector<const outcome*> results;
  sequence_id id = 0;
  for (const token_id first : {0, 100, 0}) {
    results.clear();
    for (token_id topic = first; topic < first + 16; ++topic)
      results.push_back(&graph.submit(make_sequence(++id, std::vector<token_id>(201, topic), 1)));
    graph.run_for(10s);
  }
  for (const auto* result : results)
    CHECK(result->prefill.cached_tokens() == 200);
}

TEST_CASE("an urgent prompt preempts no more streams than it needs, although their blocks are being copied") {
  virtual_graph graph{1};
  const auto worker = graph.add_worker(pb::DECODE, with_tiers(virtual_graph::sim_of(130), {.host = 400}));
  graph.start();
  std::vector<const outcome*> streams;
  for (token_id topic = 1; topic <= 4; ++topic)
    streams.push_back(&graph.submit(make_sequence(topic, {topic}, 124)));
  graph.run_until([&] { return streams.front()->tokens.size() == 110; });
  auto urgent = make_sequence(9, std::vector<token_id>(120, 9), 1);
  urgent.mutable_hints()->set_priority(1);
  const auto& result = graph.submit(urgent);
  graph.run_until([&] { return result.finish != pb::UNFINISHED; });
  CHECK(graph.load(worker).tiers(0).written_blocks() < 2 * 27);
  CHECK(std::ranges::none_of(streams, [](const outcome* each) { return each->finish != pb::UNFINISHED; }));
}

TEST_CASE("idle work between two workers is dropped when a request needs its room") {
  virtual_graph graph{1};
  graph.add_worker(pb::PREFILL, virtual_graph::sim_of(1000));
  graph.add_worker(pb::DECODE, virtual_graph::sim_of(260));
  graph.start();
  auto idle = make_sequence(1, std::vector<token_id>(1000, 1), 1);
  idle.mutable_hints()->set_idle(true);
  const auto& speculation = graph.submit(idle);
  graph.run_for(50ms);
  const auto& request = graph.submit(make_sequence(2, std::vector<token_id>(100, 2), 1));
  graph.run_for(300ms);
  CHECK(request.finish == pb::LENGTH);
  CHECK(speculation.finish == pb::FAILED);
  CHECK(graph.is_idle());
}

TEST_CASE("urgent requests pass an old one on their way through an idle prefill worker") {
  virtual_graph graph{1};
  graph.add_worker(pb::PREFILL, virtual_graph::sim_of(1000));
  graph.add_worker(pb::DECODE, virtual_graph::sim_of(8000));
  graph.start();
  for (token_id topic = 1; topic <= 9; ++topic)
    graph.submit(make_sequence(topic, {topic, topic}, 2000));
  graph.run_for(2100ms);
  for (token_id topic = 11; topic <= 17; ++topic) {
    auto urgent = make_sequence(topic, {topic, topic}, 2000);
    urgent.mutable_hints()->set_priority(1);
    const auto& result = graph.submit(urgent);
    graph.run_for(100ms);
    CHECK(!result.tokens.empty());
  }
}

TEST_CASE("pins stop at the quota, count a shared block once, and never displace one another") {
  two_workers rig{{.host = 30}};
  CHECK(rig.ask(rig.pinned(60s), rig.first).pin().tokens() == 40);
  CHECK(rig.ask(rig.pinned(60s), rig.first).pin().tokens() == 40);
  const auto partial = rig.ask(rig.pinned(60s, 500), rig.first).pin();
  CHECK(partial.tokens() == 20);
  CHECK(partial.over_quota());
  CHECK(rig.ask(rig.pinned(60s, 900), rig.first).pin().tokens() == 0);
  CHECK(rig.graph.load(rig.first).pinned_blocks() == 15);
  rig.flood(rig.first, 4);
  CHECK(rig.ask(rig.prompt, rig.first).cached_tokens() == 40);
}

TEST_CASE("through small tiers, pulls, pins, priorities and faults every answer is exact and nothing is left held") {
  const captured_log quiet;
  std::map<pb::Tier, std::uint64_t> restored;
  for (unsigned seed = 0; seed < 48; ++seed) {
    CAPTURE(seed);
    auto chosen = virtual_graph::routed_by(std::vector{"cost", "round-robin", "random"}[seed % 3]);
    chosen.gateway.set_max_attempts(100);
    chosen.conditional = true;
    virtual_graph graph{seed, chosen};
    auto& random = graph.random;
    const auto some = [&](int most) { return random() % 3 == 0 ? 0 : 1 + static_cast<int>(random() % most); };
    std::vector<replica_id> workers;
    const auto add = [&](pb::Role role) {
      auto settings = with_tiers(virtual_graph::pool_of(20 + some(10)), {some(30), some(60), some(1)});
      settings.set_max_batch(3);
      settings.set_eviction(seed % 4 == 0 ? pb::LRU : pb::REUSE);
      return workers.emplace_back(graph.add_worker(role, settings));
    };
    for (const auto role : {pb::DECODE, pb::DECODE, seed % 2 == 0 ? pb::PREFILL : pb::DECODE})
      add(role);
    graph.start();

    std::vector<std::vector<token_id>> prompts(12);
    std::ranges::generate(prompts, [&] { return random_prompt(random, 36); });
    std::map<sequence_id, std::pair<std::vector<token_id>, const outcome*>> expected;
    for (sequence_id id = 1; id <= 60; ++id) {
      const auto& prompt = prompts[random() % prompts.size()];
      auto sequence = make_sequence(id, prompt, 37);
      sequence.mutable_hints()->set_priority(some(2));
      sequence.mutable_hints()->set_pin_ms(random() % 4 == 0 ? some(2000) : 0);
      expected[id] = {prompt, &graph.submit(sequence)};
      for (auto events = random() % 250; events > 0; --events)
        graph.step();
      if (const sequence_id victim = id - random() % 3; random() % 6 == 0 && expected.erase(victim) > 0)
        graph.gateway().cancel(victim);

      const auto fault = random() % 30;
      graph.tiers.set_stalled(fault == 0 && id < 60);
      graph.tiers.fault = fault == 1 ? absl::DataLossError("damaged") : absl::OkStatus();
      if (fault == 2) {
        graph.kill(workers[random() % workers.size()]);
        add(pb::DECODE);
      } else if (fault == 3 && !graph.tiers.bucket.empty()) {
        graph.tiers.bucket.clear();
      } else if (fault < 8) {
        graph.run_for(std::chrono::milliseconds{random() % 1500});
      }
    }
    graph.run_for(10s);
    for (const auto& [id, pair] : expected) {
      CAPTURE(id);
      REQUIRE(pair.second->error.message() == "");
      REQUIRE(pair.second->tokens == pair.first);
    }
    REQUIRE(graph.is_idle());
    for (const auto id : workers) {
      const auto load = graph.is_dead(id) ? pb::Load{} : graph.load(id);
      REQUIRE(load.pinned_blocks() == 0);
      for (const auto& tier : load.tiers())
        restored[tier.tier()] += tier.restored_blocks();
    }
  }
  for (const auto tier : {pb::HOST, pb::DISK, pb::OBJECT, pb::PEER})
    CHECK_MESSAGE(restored[tier] > 100, pb::Tier_Name(tier));
}

}  // namespace dynamo::test
