#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "engine/kv/cache_loads.hpp"
#include "engine/kv/eviction/policies.hpp"
#include "engine/kv/eviction/sequence_history.hpp"
#include "support/environment.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;
using chain = std::vector<block_hash>;

/// `start`, and then that many blocks that no other chain has.
chain extended(chain start, int blocks) {
  static std::uint64_t last = 0;
  while (blocks-- > 0)
    start.push_back({.low = ++last});
  return start;
}

pb::Hints with_priority(double priority) {
  pb::Hints hints;
  hints.set_priority(priority);
  return hints;
}

/// A policy and one order, with each block named by its hash.
struct cache {
  explicit cache(pb::Eviction kind = pb::REUSE) : policy{make_eviction_policy(kind, 16)} {}

  void serve(const chain& prompt, const pb::Hints& hints = {}, int output_blocks = 0) {
    const auto whole = extended(prompt, output_blocks);
    const auto arrival = policy->on_arrival(prompt, hints, now += 10ms);
    const auto use = policy->on_departure(arrival, whole, 16 * static_cast<int>(prompt.size()), now);
    for (int depth = 0; depth < std::ssize(whole); ++depth)
      offer(static_cast<block_id>(whole[depth].low), {use, depth});
  }

  void offer(block_id id, const block_stamp& stamp) {
    const auto [held, is_new] = stamps.try_emplace(id, stamp);
    if (!is_new) {
      order->erase(id, held->second);
      held->second = policy->merge(held->second, stamp);
    }
    order->insert(id, held->second);
  }

  block_id evict() {
    const auto id = order->victim();
    order->erase(id, stamps.at(id));
    stamps.erase(id);
    return id;
  }

  void trim(std::size_t blocks) {
    while (stamps.size() > blocks)
      evict();
  }

  bool holds(const chain& blocks) const {
    return std::ranges::all_of(blocks,
                               [&](const auto& hash) { return stamps.contains(static_cast<block_id>(hash.low)); });
  }

  /// How many one-off prompts of 4 blocks it takes to push any of those out of 40 blocks.
  int flood_out(const chain& blocks) {
    int prompts = 0;
    for (; holds(blocks) && prompts < 1000; ++prompts) {
      serve(extended({}, 4));
      trim(40);
    }
    return prompts;
  }

  std::unique_ptr<eviction_policy> policy;
  std::unique_ptr<eviction_order> order = policy->make_order(1000);
  std::map<block_id, block_stamp> stamps;
  time_point now;
};

double rate(const cache_load& load, pb::Eviction kind, int blocks) {
  return hit_rate(load, *make_eviction_policy(kind, replay_block_size), blocks);
}

double gain(const cache_load& load, int blocks) {
  return rate(load, pb::REUSE, blocks) / rate(load, pb::LRU, blocks);
}

}  // namespace

TEST_CASE("eviction: the default is LRU until it has seen more than a few reuses") {
  std::mt19937 random{1};
  cache learning;
  cache lru{pb::LRU};
  std::vector<chain> prompts;
  for (int step = 1; step <= 200; ++step) {
    const auto start = step % 50 == 0 ? prompts[random() % prompts.size()] : chain{};
    prompts.push_back(extended(start, 1 + static_cast<int>(random() % 20)));
    learning.serve(prompts.back());
    lru.serve(prompts.back());
    while (lru.stamps.size() > 100)
      REQUIRE(learning.evict() == lru.evict());
  }
}

TEST_CASE("eviction: blocks of an earlier run go first, by id, and a late stamp does not make a block older") {
  for (const auto kind : {pb::LRU, pb::REUSE}) {
    cache tier{kind};
    const auto first = tier.policy->on_arrival(extended({}, 2), {}, {});
    const auto second = tier.policy->on_arrival(extended({}, 2), {}, {});
    tier.offer(1, {second, 0});
    tier.offer(2, {second, 1});
    tier.offer(9, {});
    tier.offer(3, {first, 0});
    tier.offer(1, {first, 0});
    tier.offer(2, {});
    tier.offer(7, {});
    tier.offer(8, {});
    tier.offer(8, {first, 1});
    for (const block_id expected : {7, 9, 8, 3, 2, 1})
      CHECK(tier.evict() == expected);
  }
}

TEST_CASE("eviction: priority lengthens or shortens a stay, within bounds") {
  const auto stay = [](const pb::Hints& hints) {
    cache pool;
    const auto prompt = extended({}, 4);
    pool.serve(prompt, hints);
    return pool.flood_out(prompt);
  };
  const int plain = stay({});
  CHECK(plain == 10);
  CHECK(stay(with_priority(0.5)) > 3 * plain);
  CHECK(stay(with_priority(10)) > stay(with_priority(1)));
  CHECK(stay(with_priority(1e308)) <= 32 * plain);
  pb::Hints strict;
  strict.set_strict_priority(1);
  CHECK(stay(strict) == stay(with_priority(1e308)));

  cache pool;
  for (int prompt = 0; prompt < 10; ++prompt)
    pool.serve(extended({}, 4));
  const auto lowly = extended({}, 4);
  pool.serve(lowly, with_priority(-1));
  CHECK(pool.flood_out(lowly) < plain / 2);
}

TEST_CASE("eviction: an urgent conversation keeps a head that others use, and its priority through idle work") {
  cache pool;
  const auto head = extended({}, 3);
  const auto prompt = extended(head, 5);
  pool.serve(prompt, with_priority(1));
  pb::Hints idle;
  idle.set_idle(true);
  const auto next = extended(prompt, 2);
  pool.serve(next, idle);
  pool.serve(extended(head, 1), with_priority(-1));
  CHECK(pool.flood_out(next) > 40);
}

TEST_CASE("eviction: whatever has been learnt, a conversation goes from its tail to its head") {
  for (const std::uint32_t seed : {1, 2, 3}) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    cache pool;
    const auto system = extended({}, 3);
    std::vector<chain> chats(30);
    for (int step = 0; step < 1500; ++step) {
      auto& chat = chats[random() % chats.size()];
      chat = extended(chat.empty() || random() % 3 == 0 ? system : chat, 1 + static_cast<int>(random() % 6));
      pool.serve(chat, with_priority(static_cast<double>(random() % 3) - 1), 2);
      pool.trim(150);
      const auto is_held = [&](const block_hash& hash) { return pool.holds({hash}); };
      REQUIRE(std::ranges::is_partitioned(chats[random() % chats.size()], is_held));
    }
  }
}

TEST_CASE("eviction: a next turn is known by the prompt or by the output, and idle work is no turn") {
  sequence_history history;
  std::uint64_t now = 0;
  const auto system = extended({}, 8);
  history.arrive(extended(system, 20), 0, false, ++now);
  const auto second_turn = [&](const auto& go_on) {
    const auto prompt = extended(system, 20);
    const auto arrived = ++now;
    const auto first = history.arrive(prompt, 0, false, arrived);
    const auto whole = extended(prompt, 1);
    history.depart(arrived, whole, ++now);
    const auto second = history.arrive(extended(go_on(prompt, whole), 20), 0, false, ++now);
    CHECK(second.own_class != first.own_class);
    CHECK(second.shared_blocks == 8);
    return second.own_class;
  };
  const auto expected = second_turn([](const chain&, const chain& whole) { return whole; });
  CHECK(history.output_share() == 1);
  CHECK(second_turn([](const chain& prompt, const chain&) { return prompt; }) == expected);
  CHECK(history.output_share() < 1);
  CHECK(second_turn([](const chain& prompt, const chain&) { return chain{prompt.begin(), prompt.end() - 4}; }) ==
        expected);
  CHECK(second_turn([&](const chain&, const chain& whole) {
          const auto announced = extended(whole, 1);
          history.arrive(announced, 0, true, ++now);
          return announced;
        }) == expected);
}

TEST_CASE("eviction: the end of a shared head is never placed too early, and is found after a few sharers") {
  for (const int length : {1, 7, 100, 333}) {
    sequence_history history;
    const auto head = extended({}, length);
    std::uint64_t now = 0;
    int shared = history.arrive(extended(head, 500), 0, false, ++now).shared_blocks;
    CHECK(shared == 0);
    while (now < 10) {
      shared = history.arrive(extended(head, 500), 0, false, ++now).shared_blocks;
      CHECK(shared >= length);
    }
    CHECK(shared == length);
  }
}

TEST_CASE("eviction: the history is bounded, and outlives a sequence that it has forgotten") {
  sequence_history history;
  const auto first = extended({}, 2);
  std::uint64_t now = 1;
  const auto first_class = history.arrive(first, 0, false, now).own_class;
  while (now < sequence_history::capacity + 100)
    history.arrive(extended({}, 2), 0, false, ++now);
  history.depart(1, extended(first, 2), ++now);
  CHECK(history.marks() == 2 * sequence_history::capacity);
  CHECK(history.arrive(first, 0, false, ++now).own_class == first_class);
}

TEST_CASE("eviction: the default gains where reuse can be foreseen, and keeps up with LRU where it cannot") {
  constexpr int requests = 2000;
  for (const std::uint32_t seed : {2, 3}) {
    CAPTURE(seed);
    CHECK(gain(agent_load(requests, seed), 2000) > 1.3);
    CHECK(gain(zipf_load(requests, seed), 500) > 1.3);
    CHECK(gain(chat_load(requests, /*repeats_output=*/false, seed), 2000) > 1.1);
    CHECK(gain(recency_load(requests, seed), 2000) > 0.98);
    CHECK(gain(document_load(requests, seed), 2000) > 0.98);
  }
}

TEST_CASE("eviction: the default learns at any time scale, repeats itself, and follows a change of load") {
  const auto agents = agent_load(2000, 4);
  const auto usual = rate(agents, pb::REUSE, 2000);
  CHECK(rate(agents, pb::REUSE, 2000) == usual);
  for (const double factor : {0.001, 100.0})
    CHECK(rate(sped_up(agents, factor), pb::REUSE, 2000) == doctest::Approx(usual).epsilon(0.03));

  // A policy that has learnt that first turns are worthless meets a load in which they are not.
  const auto recency = recency_load(2000, 4);
  const auto both = followed_by(agents, recency);
  const auto later_hits = rate(both, pb::REUSE, 2000) * prompt_blocks(both) - usual * prompt_blocks(agents);
  CHECK(later_hits / prompt_blocks(recency) > 0.95 * rate(recency, pb::LRU, 2000));
}

TEST_CASE("eviction: on the Mooncake trace the default has 1.4 times LRU's hits at 4,000 blocks, and never fewer") {
  const auto file = shared_path("data/traces/mooncake_conversation.jsonl");
  if (!file)
    return;
  cache_load load;
  std::ifstream lines{*file};
  for (std::string line; std::getline(lines, line);) {
    const auto fields = nlohmann::json::parse(line);
    const int tokens = fields.at("input_length");
    load.push_back({.arrival = fields.at("timestamp").get<double>() / 1000,
                    .prompt = fields.at("hash_ids").get<std::vector<token_id>>(),
                    .partial_block = tokens % 512 / 512.0});
    load.back().prompt.resize(tokens / 512);
  }
  CHECK(gain(load, 4000) >= 1.4);
  for (const int blocks : {500, 16000, 64000})
    CHECK(gain(load, blocks) >= 1);
}

}  // namespace dynamo::test
