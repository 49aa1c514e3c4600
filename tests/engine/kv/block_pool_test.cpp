#include "engine/kv/block_pool.hpp"

#include <algorithm>
#include <map>
#include <random>

#include "engine/kv/block_table.hpp"
#include "engine/kv/eviction/policies.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("the pool agrees with a list of cached blocks in order of release") {
  constexpr int total = 12;
  const auto policy = make_eviction_policy(pb::LRU, 4);
  block_pool pool{total, *policy};
  std::vector<block_id> held;
  std::vector<block_id> cached;
  std::map<std::uint64_t, block_id> content;
  const auto key_of = [&](block_id id) {
    return std::ranges::find_if(content, [id](const auto& entry) { return entry.second == id; });
  };
  std::mt19937 random{3};
  int evictions = 0;
  for (int step = 0; step < 5000; ++step) {
    const block_hash hash{random() % 30, 0};
    if (const auto action = random() % 4; action == 0 && pool.available() > 0) {
      const bool must_evict = pool.used() + pool.cached() == total;
      const auto id = pool.allocate();
      REQUIRE(std::ranges::count(held, id) == 0);
      if (must_evict) {
        REQUIRE(id == cached.front());
        content.erase(key_of(id));
        cached.erase(cached.begin());
        ++evictions;
      }
      REQUIRE((key_of(id) == content.end()));
      held.push_back(id);
      pool.publish(id, hash, {});
      content.try_emplace(hash.low, id);
    } else if (action == 1) {
      const auto id = pool.acquire(hash);
      REQUIRE(id.value_or(-1) == (content.contains(hash.low) ? content[hash.low] : -1));
      if (id) {
        held.push_back(*id);
        std::erase(cached, *id);
      }
    } else if (!held.empty()) {
      std::swap(held[random() % held.size()], held.back());
      const auto id = held.back();
      held.pop_back();
      pool.release(id);
      if (std::ranges::count(held, id) == 0 && key_of(id) != content.end()) {
        pool.touch({key_of(id)->first, 0}, {.use = policy->on_departure({}, {}, 0, {})});
        cached.push_back(id);
      }
    }
    REQUIRE(pool.cached() == std::ssize(cached));
  }
  CHECK(evictions > 100);
}

TEST_CASE("a cached prefix never covers the last token, and is evicted from its end") {
  const auto policy = make_eviction_policy(pb::LRU, 4);
  block_pool pool{3, *policy};
  const auto reusable_tokens = [&](int length) {
    block_table table{pool, 4, {}};
    for (int token = 0; token < length; ++token)
      table.append(token);
    return table.reuse_cached();
  };
  {
    block_table table{pool, 4, {}};
    for (int token = 0; token < 12; ++token)
      table.append(token);
    table.allocate_missing();
    table.advance(12);
  }
  CHECK(reusable_tokens(12) == 8);
  CHECK(reusable_tokens(13) == 12);
  pool.allocate();
  CHECK(reusable_tokens(13) == 8);
}

}  // namespace dynamo::test
