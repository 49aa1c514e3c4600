#include "actors/encoder/embedding_cache.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

std::vector<float> values_for(int name) {
  std::vector<float> values(1 + name * 7 % 23);
  std::iota(values.begin(), values.end(), static_cast<float>(100 * name));
  return values;
}

bool insert(embedding_cache& cache, int name) {
  const auto values = values_for(name);
  return cache.insert(std::to_string(name), values.size() * sizeof(float), values);
}

TEST_CASE("the embedding cache gives up the least recently used, by bytes") {
  auto cache = must(embedding_cache::make(100, 200, /*holds_values=*/false));
  const auto use = [&](const std::string& name, std::size_t bytes = 40) {
    const bool was_there = cache.acquire(name);
    REQUIRE((was_there || cache.insert(name, bytes, {})));
    cache.release(name);
    return was_there;
  };
  use("a");
  use("b");
  CHECK(use("a"));
  use("c");
  CHECK(cache.evictions() == 1);
  CHECK_FALSE(use("larger than the cache", 101));
  CHECK(use("a"));
  CHECK(use("c"));
  CHECK_FALSE(use("b"));
  CHECK(cache.stored_bytes() == 80);
}

TEST_CASE("embeddings that are held keep their values, and no free byte is lost") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const std::size_t capacity = sizeof(float) * (random() % 80);
    auto cache = must(embedding_cache::make(capacity, 200, /*holds_values=*/true));
    std::multiset<int> held;
    for (int turn = 0; turn < 300; ++turn) {
      std::size_t held_bytes = 0;
      for (const int name : std::set<int>{held.begin(), held.end()}) {
        REQUIRE(cache.values_of(std::to_string(name)) == values_for(name));
        held_bytes += values_for(name).size() * sizeof(float);
      }
      REQUIRE(cache.stored_bytes() - held_bytes <= capacity);
      if (const int name = static_cast<int>(random() % 30); random() % 2 == 0) {
        const bool fits = held_bytes + values_for(name).size() * sizeof(float) <= cache.total_bytes();
        if (cache.acquire(std::to_string(name)) || insert(cache, name))
          held.insert(name);
        else
          REQUIRE_FALSE(fits);
      } else if (!held.empty()) {
        const auto chosen = std::next(held.begin(), static_cast<int>(random() % held.size()));
        cache.release(std::to_string(*chosen));
        held.erase(chosen);
      }
    }
  }
}

}  // namespace
}  // namespace dynamo::test
