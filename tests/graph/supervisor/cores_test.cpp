#include "graph/supervisor/cores.hpp"

#include <random>
#include <set>

#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("workers get whole physical cores, evenly, after those who ask for a number") {
  const host_cores host{.cores = {{0, 5}, {1, 6}, {2, 7}, {3, 8}, {4, 9}}};
  const auto shares = share_cores(host, std::vector{0, 2, 0});
  CHECK(shares[0].cores == std::vector{0, 5});
  CHECK(shares[1].cores == std::vector{1, 6, 2, 7});
  CHECK(shares[2].cores == std::vector{3, 8, 4, 9});
  CHECK(shares[2].threads == 2);

  const auto alone = share_cores(host, std::vector{0}).front();
  CHECK(alone.threads == 5);
  CHECK(alone.may_spin);
  CHECK(share_cores({.cores = host.cores, .quota = 2}, std::vector{0}).front().threads == 2);
}

TEST_CASE("threads that may spin never outnumber the processors, nor share one") {
  std::mt19937 random{5};
  for (int round = 0; round < 500; ++round) {
    host_cores host{.quota = 1 + static_cast<int>(random() % 24)};
    const int cores = 1 + static_cast<int>(random() % 8);
    const bool hyperthreads = random() % 2 == 0;
    for (int core = 0; core < cores; ++core)
      host.cores.push_back(hyperthreads ? std::vector{core, core + cores} : std::vector{core});
    std::vector<int> wanted(1 + random() % 5);
    for (auto& threads : wanted)
      threads = random() % 2 == 0 ? 0 : static_cast<int>(random() % 5);

    const auto shares = share_cores(host, wanted);
    int spinning = 0;
    std::set<int> taken;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      REQUIRE(shares[i].threads >= 1);
      REQUIRE((wanted[i] == 0 || shares[i].threads == wanted[i]));
      spinning += shares[i].may_spin ? shares[i].threads : 0;
      for (const int cpu : shares[i].cores)
        REQUIRE(taken.insert(cpu).second);
    }
    REQUIRE(spinning <= std::min(host.quota, hyperthreads ? 2 * cores : cores));
  }
}

}  // namespace dynamo::test
