#include "actors/router/block_feed.hpp"

#include <array>
#include <deque>
#include <random>

#include "actors/worker_status.hpp"
#include "engine/kv/block_pool.hpp"
#include "engine/kv/eviction/policies.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

TEST_CASE("lost, repeated and swapped block events never leave the index wrong") {
  int gaps = 0;
  for (unsigned seed = 0; seed < 30; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const auto policy = make_eviction_policy(pb::LRU, 4);
    block_pool pool{20, *policy};
    prefix_index index;
    block_feed feed;
    time_point now;
    std::uint64_t number = 0;
    bool wants_snapshot = false;
    std::deque<pb::BlockEvents> wire;

    const auto send = [&] {
      const auto changes = pool.take_changes();
      auto& batch = wire.emplace_back();
      batch.set_number(number += changes.empty() ? 0 : 1);
      batch.set_snapshot(std::exchange(wants_snapshot, false));
      for (const auto& run : batch.snapshot() ? std::vector{block_run{true, pool.contents()}} : changes)
        *batch.add_events() = to_proto(run);
    };
    const auto deliver = [&] {
      for (; !wire.empty(); wire.pop_front()) {
        const auto result = feed.apply(wire.front(), index, 0, now += 100ms);
        wants_snapshot = wants_snapshot || result.needs_snapshot;
        gaps += result.found_gap ? 1 : 0;
      }
    };
    for (int round = 0; round < 20; ++round) {
      for (int batches = 0; batches < 4; ++batches) {
        const auto block = pool.allocate();
        pool.publish(block, {random() % 60, 1}, {});
        pool.release(block);
        send();
      }
      const auto victim = wire.begin() + static_cast<int>(random() % 3);
      if (const auto fault = random() % 4; fault == 0)
        wire.erase(victim + 1);
      else if (fault == 1)
        std::iter_swap(victim, victim + 1);
      else if (fault == 2)
        wire.push_back(*victim);
      deliver();
      // Statuses go on coming, with or without events.
      for (int statuses = 0; statuses < 2; ++statuses) {
        send();
        deliver();
      }
      for (std::uint64_t key = 0; key < 60; ++key) {
        const std::array chain{block_hash{key, 1}};
        std::array<holding, 1> held{};
        index.match(chain, held);
        REQUIRE((held[0].device == 1) == pool.contains(chain[0]));
      }
    }
  }
  CHECK(gaps > 100);
}

TEST_CASE("a snapshot that does not come is asked for again") {
  prefix_index index;
  block_feed feed;
  pb::BlockEvents late;
  late.set_number(5);
  const time_point start;
  CHECK(feed.apply(late, index, 0, start).needs_snapshot);
  CHECK_FALSE(feed.apply(late, index, 0, start + 100ms).needs_snapshot);
  CHECK(feed.apply(late, index, 0, start + 2s).needs_snapshot);
}

}  // namespace dynamo::test
