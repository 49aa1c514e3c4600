#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "actors/planner/allocation.hpp"
#include "actors/planner/demand.hpp"
#include "actors/planner/forecast.hpp"

namespace dynamo {
namespace {

using doctest::Approx;

void feed(forecast& rate, std::mt19937& random, double mean, int seconds) {
  for (int second = 0; second < seconds; ++second)
    rate.add(std::poisson_distribution{mean}(random));
}

TEST_CASE("a forecast takes noise for neither a jump nor a trend") {
  std::mt19937 random{1};
  forecast rate;
  feed(rate, random, 50, 180);
  double highest = 0;
  for (int second = 0; second < 2000; ++second) {
    feed(rate, random, 50, 1);
    highest = std::max(highest, rate.peak_within(60));
  }
  CHECK(highest < 56);
  CHECK(rate.level() == Approx(50).epsilon(0.05));
  CHECK(rate.variance() == Approx(50).epsilon(0.3));
}

TEST_CASE("a forecast follows a jump without overshooting, and forgets a spike") {
  std::mt19937 random{2};
  forecast rate;
  feed(rate, random, 50, 180);
  feed(rate, random, 150, 3);
  for (int second = 0; second < 60; ++second) {
    REQUIRE(rate.peak_within(60) == Approx(150).epsilon(0.15));
    feed(rate, random, 150, 1);
  }
  feed(rate, random, 50, 10);
  CHECK(rate.peak_within(60) == Approx(50).epsilon(0.15));
}

TEST_CASE("a forecast extends a rise, and not a fall") {
  forecast rising;
  forecast falling;
  for (int second = 0; second <= 200; ++second) {
    rising.add(second);
    falling.add(300 - second);
  }
  CHECK(rising.peak_within(60) == Approx(260));
  CHECK(falling.peak_within(60) == Approx(100));
}

TEST_CASE("the demand for replicas is set by the tightest limit") {
  replica_model replica{.costs = {.step = 0.01, .stream = 1e-3, .prompt_token = 1e-4},
                        .max_streams = 1000,
                        .chunk_tokens = 1e4,
                        .itl_limit = 0.05,
                        .queue_limit = 2};
  pool_demand demand{.mean = {.streams = 2000, .prompt_tokens = 20000}};
  CHECK(replicas_for(demand, replica) == Approx(4 / 0.8));
  SUBCASE("the room for streams") {
    replica.max_streams = 4;
    CHECK(replicas_for(demand, replica) == Approx(4 + 500 * 0.01));
  }
  SUBCASE("the chunk") {
    replica.chunk_tokens = 50;
    CHECK(replicas_for(demand, replica) == Approx(4 + 400 * 0.01));
  }
  SUBCASE("an ITL that no number of replicas could reach") {
    replica.itl_limit = 0.005;
    CHECK(replicas_for(demand, replica) == Approx(4 / (1 - 10 / 13.75)));
  }
  SUBCASE("bursts, the more so under a tight TTFT") {
    demand = {.mean = {.prompt_tokens = 20000}, .deviation = {.prompt_tokens = 10000}};
    const double patient = replicas_for(demand, replica);
    CHECK(patient > 2.2);
    replica.queue_limit = 0.2;
    CHECK(replicas_for(demand, replica) > patient + 1);
  }
}

pool_claim claim(std::uint32_t replicas, double need, std::uint32_t gpus = 1) {
  const auto wanted = static_cast<std::uint32_t>(std::ceil(need));
  return {.gpus = gpus,
          .replicas = replicas,
          .ready = replicas,
          .need = need,
          .wanted = wanted,
          .spares = wanted,
          .kept = std::max(wanted, replicas)};
}

TEST_CASE("a large replica takes the GPUs of several small ones, or none of them") {
  const auto never = [](role_switch) { return false; };
  using counts = std::vector<std::uint32_t>;
  CHECK(allocate(std::vector{claim(8, 3), claim(1, 2, 4)}, 12, never).replicas == counts{4, 1});
  CHECK(allocate(std::vector{claim(4, 3), claim(1, 2, 4)}, 12, never).replicas == counts{4, 2});
  CHECK(allocate(std::vector{claim(4, 1), claim(1, 2, 4)}, 8, never).replicas == counts{4, 1});
}

TEST_CASE("under a steady need, an allocation comes to rest") {
  std::mt19937 random{3};
  for (int round = 0; round < 500; ++round) {
    CAPTURE(round);
    std::vector<pool_claim> pools(3);
    for (auto& pool : pools)
      pool = claim(random() % 8, 0.1 * static_cast<double>(random() % 120), 1U << (random() % 3));
    const auto budget = 1 + random() % 40;
    bool rests = false;
    for (int turn = 0; turn < 8 && !rests; ++turn) {
      const auto plan = allocate(pools, budget, [&](role_switch) { return round % 2 == 0; });
      rests = plan.switches.empty() && std::ranges::equal(plan.replicas, pools, {}, {}, &pool_claim::replicas);
      for (std::size_t index = 0; index < pools.size(); ++index)
        pools[index] = claim(plan.replicas[index], pools[index].need, pools[index].gpus);
    }
    REQUIRE(rests);
    std::uint64_t gpus = 0;
    for (const auto& pool : pools)
      gpus += std::uint64_t{pool.replicas} * pool.gpus;
    REQUIRE(gpus <= budget);
  }
}

}  // namespace
}  // namespace dynamo
