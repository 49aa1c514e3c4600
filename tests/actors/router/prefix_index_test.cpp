#include "actors/router/prefix_index.hpp"

#include <array>
#include <bit>
#include <deque>
#include <random>

#include "naive_prefix_index.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

using chain = std::vector<block_hash>;
using tier = prefix_index::tier;
using overlap_list = std::vector<std::uint32_t>;

chain extended(chain blocks, std::size_t count, std::mt19937_64& random) {
  for (; count > 0; --count)
    blocks.push_back({random(), random()});
  return blocks;
}

chain part_of(const chain& blocks, std::size_t begin, std::size_t end) {
  return {blocks.begin() + static_cast<std::ptrdiff_t>(begin), blocks.begin() + static_cast<std::ptrdiff_t>(end)};
}

std::vector<holding> holdings_of(const auto& index, const chain& blocks, std::size_t workers) {
  std::vector holdings(workers, holding{7, 7, 7});
  index.match(blocks, holdings);
  return holdings;
}

overlap_list overlaps_of(const prefix_index& index, const chain& blocks, std::size_t workers) {
  overlap_list overlaps;
  for (const auto& held : holdings_of(index, blocks, workers))
    overlaps.push_back(held.device);
  return overlaps;
}

/// Chains that branch off one another.
std::vector<chain> make_tree(std::size_t longest_branch, std::mt19937_64& random) {
  std::vector<chain> chains{extended({}, longest_branch, random)};
  while (chains.size() < 12) {
    const auto& trunk = chains[random() % chains.size()];
    chains.push_back(extended(part_of(trunk, 0, random() % trunk.size()), 1 + random() % longest_branch, random));
  }
  return chains;
}

/// A prefix, a suffix, a middle or one block; forwards, backwards, shuffled or with repeats.
chain make_event(const chain& blocks, std::mt19937_64& random) {
  const auto begin = random() % 2 == 0 ? 0 : random() % blocks.size();
  const auto rest = blocks.size() - begin;
  auto event = part_of(blocks, begin, begin + std::array{rest, rest, random() % rest, std::size_t{1}}[random() % 4]);
  const auto order = random() % 8;
  if (order < 2)
    std::ranges::reverse(event);
  if (order == 2)
    std::ranges::shuffle(event, random);
  for (std::size_t i = 0; order == 3 && i < event.size(); i += 5)
    event[i] = event[random() % event.size()];
  return event;
}

void compare_with_twin(const std::vector<chain>& chains, const overlap_list& workers, int steps,
                       std::mt19937_64& random, unsigned tiers = 1) {
  prefix_index index;
  naive_prefix_index twin;
  const auto slots = std::ranges::max(workers) + 1;
  for (int step = 0; step < steps; ++step) {
    CAPTURE(step);
    const auto worker = workers[random() % workers.size()];
    const auto& blocks = chains[random() % chains.size()];
    const auto event = make_event(blocks, random);
    // Tides of stores and removals make the index grow and shrink.
    const auto store_percent = step * 6 / steps % 2 == 0 ? 75U : 15U;
    const auto roll = random() % 100;
    const auto level = static_cast<tier>(random() % tiers);
    const auto apply = [&](auto& target) {
      if (roll < store_percent)
        target.store(worker, event, level);
      else if (roll < 97)
        target.remove(worker, event, level);
      else
        target.clear(worker);
    };
    apply(index);
    apply(twin);
    REQUIRE(index.size() == twin.size());
    for (const auto* asked : {&blocks, &chains[random() % chains.size()]})
      REQUIRE(holdings_of(index, *asked, slots) == holdings_of(twin, *asked, slots));
  }
  for (const auto worker : workers)
    index.clear(worker);
  CHECK(index.size() == 0);
}

}  // namespace

TEST_CASE("a worker's overlap ends at the first block that it lacks") {
  std::mt19937_64 random{1};
  const auto blocks = extended({}, 10, random);
  prefix_index index;
  CHECK(overlaps_of(index, blocks, 3) == overlap_list{0, 0, 0});
  index.store(0, blocks);
  index.store(1, part_of(blocks, 0, 6));
  index.store(2, part_of(blocks, 1, 10));
  CHECK(overlaps_of(index, blocks, 3) == overlap_list{10, 6, 0});
  CHECK(overlaps_of(index, {}, 3) == overlap_list{0, 0, 0});

  index.remove(0, part_of(blocks, 4, 5));
  index.store(2, part_of(blocks, 0, 1));
  CHECK(overlaps_of(index, blocks, 3) == overlap_list{4, 6, 10});
  index.store(0, part_of(blocks, 4, 5));
  index.clear(2);
  CHECK(overlaps_of(index, blocks, 3) == overlap_list{10, 6, 0});
  CHECK(index.size() == 10);
}

TEST_CASE("a worker's prefix goes on from its device through whichever tier has the next block") {
  std::mt19937_64 random{1};
  const auto blocks = extended({}, 10, random);
  prefix_index index;
  index.store(0, part_of(blocks, 0, 3));
  index.store(0, part_of(blocks, 2, 5), tier::host);
  index.store(0, part_of(blocks, 4, 8), tier::disk);
  index.store(0, part_of(blocks, 9, 10), tier::host);
  index.store(1, blocks, tier::disk);
  index.store(1, part_of(blocks, 6, 9), tier::host);
  index.store(2, part_of(blocks, 1, 10), tier::host);
  CHECK(holdings_of(index, blocks, 3) == std::vector<holding>{{3, 2, 3}, {0, 3, 7}, {}});
  index.remove(0, part_of(blocks, 1, 3));
  index.remove(1, blocks, tier::host);
  CHECK(holdings_of(index, blocks, 3) == std::vector<holding>{{1, 0, 0}, {0, 0, 10}, {}});
  for (const prefix_index::slot worker : {0, 1, 2})
    index.clear(worker);
  CHECK(index.size() == 0);
}

TEST_CASE("the index agrees with its naive twin") {
  std::mt19937_64 random{2};
  SUBCASE("on short chains with many holders") {
    compare_with_twin(make_tree(12, random), {0, 1, 2, 63, 64, 65, 127, 128, 200}, 6000, random);
  }
  SUBCASE("on three tiers") {
    compare_with_twin(make_tree(20, random), {0, 1, 63, 64, 130}, 3000, random, 3);
  }
  SUBCASE("on chains that span pages") {
    compare_with_twin(make_tree(1500, random), {0, 1, 70}, 240, random);
  }
  SUBCASE("on blocks that the table cannot tell apart") {
    auto chains = make_tree(40, random);
    for (auto& blocks : chains) {
      for (auto& block : blocks)
        block.high = std::rotr(block.low ^ block.high % 9, 32);
    }
    compare_with_twin(chains, {0, 1}, 1500, random);
  }
}

TEST_CASE("the index's memory follows the blocks that exist") {
  constexpr std::uint32_t workers = 8;
  std::mt19937_64 random{3};
  prefix_index index;
  const auto empty_bytes = index.memory_bytes();
  const auto is_lean = [&] { return index.memory_bytes() <= empty_bytes + 4096 + 200 * index.size(); };
  std::deque<chain> cached;
  std::vector<chain> remnants;
  // Each sequence leaves its first two blocks behind, so that no page empties by itself.
  const auto evict = [&] {
    const auto& blocks = cached.front();
    index.remove(remnants.size() % workers, chain{blocks.rbegin(), blocks.rend() - 2});
    remnants.push_back(part_of(blocks, 0, 2));
    cached.pop_front();
  };
  for (std::uint32_t sequence = 0; sequence < 1000; ++sequence) {
    index.store(sequence % workers, cached.emplace_back(extended({}, 400, random)));
    if (cached.size() > 200)
      evict();
    REQUIRE(is_lean());
  }
  const auto full_bytes = index.memory_bytes();
  CHECK(full_bytes > index.size() * sizeof(block_hash));
  CHECK(full_bytes < index.size() * 64);
  while (!cached.empty()) {
    evict();
    REQUIRE(is_lean());
  }
  CHECK(index.size() == 2000);
  for (std::size_t i = 0; i < remnants.size(); ++i) {
    overlap_list expected(workers);
    expected[i % workers] = 2;
    REQUIRE(overlaps_of(index, remnants[i], workers) == expected);
  }
  for (std::uint32_t worker = 0; worker < workers; ++worker)
    index.clear(worker);
  CHECK(index.memory_bytes() <= empty_bytes + 4096);
}

}  // namespace dynamo::test
