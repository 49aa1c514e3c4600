#include <doctest/doctest.h>

#include <random>

#include "actors/planner/scripted_fleet.hpp"

namespace dynamo::test {
namespace {

/// One aggregated replica serves so many of the default requests a second at the ITL limit: 0.8 / (0.09 + 0.04).
constexpr double one_replica = 6.15;

std::vector<pool_spec> aggregated(std::uint32_t least = 1, std::uint32_t most = 100) {
  return {{.node = "decode", .min_replicas = least, .max_replicas = most, .chunk_tokens = 1000}};
}

std::vector<pool_spec> disaggregated(std::uint32_t least = 1) {
  return {{.node = "prefill", .kind = pool_kind::prefill, .min_replicas = least, .chunk_tokens = 1000},
          {.node = "decode", .takes_prompts = false, .min_replicas = least}};
}

pb::PlannerSettings with_budget(std::uint32_t gpus) {
  auto settings = scripted_fleet::defaults();
  settings.set_gpu_budget(gpus);
  return settings;
}

TEST_CASE("flapping: two workers at a steady 70% stay two") {
  scripted_fleet graph{aggregated(), {{"decode", 2}}};
  std::mt19937 random{1};
  for (int second = 0; second < 1800; ++second) {
    graph.traffic().rate = std::poisson_distribution{0.7 * 2 * one_replica * 4}(random) / 4.0;
    graph.run(1);
  }
  CHECK(graph.decisions.empty());
  graph.traffic().rate = 0.3 * 2 * one_replica;
  graph.run(60);
  CHECK(graph.wanted["decode"] == 1);
}

TEST_CASE("flapping: a load that one worker could only just serve does not take the second away") {
  scripted_fleet graph{aggregated(), {{"decode", 2}}};
  for (int turn = 0; turn < 6; ++turn) {
    graph.traffic().rate = (turn % 2 == 0 ? 0.95 : 1.02) * one_replica;
    graph.run(120);
  }
  CHECK(graph.decisions.empty());
}

TEST_CASE("a request wakes its pool at a full budget although a gateway is silent") {
  scripted_fleet graph{{{.node = "a", .model = "a"}, {.node = "b", .model = "b", .min_replicas = 0}},
                       {{"a", 3}, {"b", 0}},
                       with_budget(3)};
  graph.gateways[2].is_heard = false;
  graph.traffic("a").rate = one_replica;
  graph.run(60);
  CHECK(graph.wanted["a"] == 3);
  graph.traffic("b").waiting = 1;
  graph.run(20);
  CHECK(graph.wanted == replica_counts{{"a", 2}, {"b", 1}});
}

TEST_CASE("zero traffic: a confirmed zero shrinks a pool to its minimum") {
  scripted_fleet graph{aggregated(2), {{"decode", 6}}};
  SUBCASE("from the start") {}
  SUBCASE("after a load") {
    graph.traffic().rate = 5.3 * one_replica;
    graph.run(100);
    graph.traffic().rate = 0;
  }
  graph.run(25);
  CHECK(graph.wanted["decode"] == 6);
  graph.run(20);
  CHECK(graph.wanted["decode"] == 2);
  graph.run(600);
  CHECK(graph.wanted["decode"] == 2);
}

TEST_CASE("metrics outage: unknown is not zero, and the size is held") {
  scripted_fleet graph{aggregated(0), {{"decode", 5}}};
  graph.gateways[2].loads[""].rate = 4.5 * one_replica;
  graph.run(100);
  SUBCASE("the busy gateway of two is silent") {
    graph.gateways[2].is_heard = false;
  }
  SUBCASE("all are silent") {
    graph.gateways[1].is_heard = graph.gateways[2].is_heard = false;
  }
  graph.run(600);
  CHECK(graph.decisions.empty());
  CHECK(graph.log.count("traffic is unknown") == 1);

  // What was counted meanwhile comes in one report, and is no burst.
  graph.gateways[1].is_heard = graph.gateways[2].is_heard = true;
  graph.run(100);
  CHECK(graph.decisions.empty());
  graph.gateways[2].loads[""].rate = 1.5 * one_replica;
  graph.run(60);
  CHECK(graph.wanted["decode"] == 2);
}

TEST_CASE("a pool follows a step within seconds, and replicas that start count toward it") {
  scripted_fleet graph{aggregated(), {{"decode", 2}}};
  graph.start_seconds = 120;
  graph.traffic().rate = 1.5 * one_replica;
  graph.run(200);
  graph.traffic().rate = 7.5 * one_replica;
  graph.run(5);
  CHECK(graph.wanted["decode"] == 8);
  graph.run(300);
  CHECK(std::ranges::max(graph.decisions, {}, &planner_decision::after).after == 8);
  CHECK(graph.decisions.back().reason.find("46.1 requests/s of 1000 tokens in and 100 out") != std::string::npos);
}

TEST_CASE("on a ramp the planner looks as far ahead as it has seen a start take") {
  const auto size_after_ramp = [](int start_seconds) {
    scripted_fleet graph{aggregated(), {{"decode", 1}}};
    graph.start_seconds = start_seconds;
    for (int second = 0; second < 615; ++second) {
      graph.traffic().rate = one_replica * second / 30;
      graph.run(1);
    }
    return graph.wanted["decode"];
  };
  CHECK(size_after_ramp(2) == 21);
  CHECK(size_after_ramp(150) == 26);
}

TEST_CASE("requests that miss the SLO enlarge a pool that the model finds large enough") {
  scripted_fleet graph{aggregated(), {{"decode", 4}}};
  graph.traffic() = {.rate = 3.5 * one_replica, .slow_share = 0.02};
  graph.run(300);
  CHECK(graph.decisions.empty());
  graph.traffic().slow_share = 0.3;
  graph.run(150);
  CHECK(graph.wanted["decode"] == 5);
}

TEST_CASE("requests that wait for too long add to the demand") {
  scripted_fleet graph{aggregated(), {{"decode", 2}}};
  graph.traffic() = {.rate = 1.5 * one_replica, .waiting = 10};
  graph.run(60);
  CHECK(graph.decisions.empty());
  graph.traffic().waiting = 400;
  graph.run(1);
  CHECK(graph.wanted["decode"] == 4);
}

TEST_CASE("replicas that were added for a backlog go with it, without waiting for scale_down_delay") {
  scripted_fleet graph{aggregated(), {{"decode", 3}}};
  graph.traffic().rate = 2.5 * one_replica;
  graph.run(100);
  graph.traffic().waiting = 500;
  graph.run(60);
  CHECK(graph.wanted["decode"] > 5);
  graph.traffic().waiting = 0;
  graph.run(3);
  CHECK(graph.wanted["decode"] == 3);
}

TEST_CASE("a large pool that shrinks keeps a margin in proportion") {
  scripted_fleet graph{aggregated(), {{"decode", 40}}};
  graph.traffic().rate = 20 * one_replica;
  graph.run(100);
  CHECK(graph.wanted["decode"] == 22);
}

TEST_CASE("encode, prefill and decode pools are sized each by its own work") {
  auto pools = disaggregated();
  pools.push_back({.node = "encode", .kind = pool_kind::encode, .chunk_tokens = 1000});
  scripted_fleet graph{pools, {{"encode", 1}, {"prefill", 1}, {"decode", 1}}};
  const auto sizes_for = [&](scripted_fleet::load load) {
    graph.traffic() = load;
    graph.run(400);
    return std::vector{graph.wanted["encode"], graph.wanted["prefill"], graph.wanted["decode"]};
  };
  using sizes = std::vector<std::uint32_t>;
  CHECK(sizes_for({.rate = 25}) == sizes{1, 3, 2});
  CHECK(sizes_for({.rate = 25, .media = 1800}) == sizes{5, 3, 2});
  CHECK(sizes_for({.rate = 25, .input = 3000}) == sizes{1, 8, 2});
  CHECK(sizes_for({.rate = 25, .output = 500}) == sizes{1, 3, 7});
}

TEST_CASE("a spare worker switches its role before a new one starts") {
  scripted_fleet graph{disaggregated(), {{"prefill", 3}, {"decode", 7}}};
  graph.traffic() = {.rate = 25, .output = 500};
  graph.run(60);
  REQUIRE(graph.decisions.empty());
  graph.traffic().rate = 12;
  graph.run(15);
  graph.traffic().input = 4500;
  SUBCASE("if the fleet agrees") {
    graph.run(5);
    CHECK(graph.wanted == replica_counts{{"prefill", 6}, {"decode", 4}});
    CHECK(graph.decisions.size() == 3);
    for (const auto& decision : graph.decisions)
      CHECK(decision.switched_from == "decode");
  }
  SUBCASE("and one is started if it does not") {
    graph.switches = false;
    graph.run(5);
    CHECK(graph.wanted == replica_counts{{"prefill", 6}, {"decode", 7}});
  }
}

TEST_CASE("a short budget is shared by need, and waits for those that drain") {
  scripted_fleet graph{disaggregated(), {{"prefill", 6}, {"decode", 2}}, with_budget(8)};
  graph.switches = false;
  graph.drain_seconds = 20;
  graph.traffic() = {.rate = 40, .output = 600};  // It takes 4 and 12.
  for (int second = 0; second < 300; ++second) {
    graph.run(1);
    REQUIRE(graph.gpus_held() <= 8);
  }
  CHECK(graph.wanted == replica_counts{{"prefill", 2}, {"decode", 6}});
  CHECK(graph.decisions.size() == 2);
  CHECK(graph.decisions.front().reason.starts_with("the gpu_budget is short"));
}

TEST_CASE("pools sleep after idle_delay, wake at once, and remember their costs") {
  scripted_fleet graph{disaggregated(0), {{"prefill", 1}, {"decode", 1}}};
  graph.start_seconds = 60;
  graph.traffic().rate = 1;
  graph.run(60);
  graph.traffic().rate = 0;
  graph.run(115);
  CHECK(graph.decisions.empty());
  graph.run(1000);
  CHECK(graph.wanted == replica_counts{{"prefill", 0}, {"decode", 0}});
  CHECK(graph.decisions.size() == 2);

  graph.traffic().waiting = 1;
  graph.report(1);
  CHECK(graph.wanted == replica_counts{{"prefill", 1}, {"decode", 1}});
  graph.traffic().rate = 25;
  graph.run(10);
  CHECK(graph.wanted == replica_counts{{"prefill", 3}, {"decode", 2}});
}

TEST_CASE("a graph that starts at zero wakes before it has heard of any rate") {
  scripted_fleet graph{aggregated(0), {}, with_budget(1)};
  graph.traffic().waiting = 1;
  graph.report(1);
  CHECK(graph.wanted["decode"] == 1);
}

TEST_CASE("gateways add up, and each model has its own pools") {
  scripted_fleet graph{{{.node = "a", .model = "a", .min_replicas = 0, .chunk_tokens = 1000},
                        {.node = "b", .model = "b", .min_replicas = 0, .chunk_tokens = 1000}},
                       {{"a", 1}, {"b", 1}},
                       with_budget(5)};
  graph.traffic("a").rate = graph.gateways[2].loads["a"].rate = 2.2 * one_replica;
  graph.run(200);
  CHECK(graph.wanted == replica_counts{{"a", 5}, {"b", 0}});
  graph.traffic("b").waiting = 1;
  graph.run(10);
  CHECK(graph.wanted == replica_counts{{"a", 4}, {"b", 1}});
}

TEST_CASE("advice changes nothing, and is given once") {
  auto settings = scripted_fleet::defaults();
  settings.set_advise_only(true);
  scripted_fleet graph{aggregated(), {{"decode", 2}}, settings};
  graph.traffic().rate = 4.5 * one_replica;
  graph.run(300);
  CHECK(graph.wanted["decode"] == 2);
  REQUIRE(graph.decisions.size() == 1);
  CHECK(graph.decisions[0].is_advice);
  CHECK(graph.decisions[0].before == 2);
  CHECK(graph.decisions[0].after == 5);
  graph.wanted["decode"] = 5;
  graph.run(300);
  CHECK(graph.log.lines().size() == 1);
  CHECK(graph.log.count("the planner advises scaling decode from 2 to 5") == 1);
}

TEST_CASE("a planner that does not lead, or is refused, acts as soon as it can") {
  scripted_fleet graph{aggregated(), {{"decode", 2}}};
  SUBCASE("another leads") {
    graph.leads = false;
  }
  SUBCASE("the fleet refuses") {
    graph.scales = false;
  }
  graph.traffic().rate = 4.5 * one_replica;
  graph.run(100);
  CHECK(graph.wanted["decode"] == 2);
  CHECK(graph.decisions.empty());
  CHECK(graph.log.count("a reload is under way") == (graph.scales ? 0 : 1));
  graph.leads = graph.scales = true;
  graph.run(1);
  CHECK(graph.wanted["decode"] == 5);
}

TEST_CASE("replicas that somebody else has added stay for scale_down_delay") {
  scripted_fleet graph{aggregated(), {{"decode", 1}}};
  graph.traffic().rate = 1;
  graph.run(100);
  graph.wanted["decode"] = 4;
  graph.run(29);
  CHECK(graph.wanted["decode"] == 4);
  graph.run(3);
  CHECK(graph.wanted["decode"] == 1);
}

TEST_CASE("the dynamo policy applies its formulas every 180 s") {
  auto settings = scripted_fleet::defaults();
  settings.set_policy("dynamo");
  scripted_fleet graph{disaggregated(), {{"prefill", 9}, {"decode", 4}}, settings};
  graph.traffic() = {.rate = 45, .output = 200};
  graph.run(175);
  CHECK(graph.decisions.empty());
  graph.run(10);
  // Prefill: 45 x 0.1 s. Decode: 67.5 streams each should take 37 ms and take 30, so 129 fit, for 2,094 tokens/s.
  CHECK(graph.wanted == replica_counts{{"prefill", 5}, {"decode", 5}});
  graph.traffic().rate = 0;
  graph.run(360);
  CHECK(graph.wanted == replica_counts{{"prefill", 1}, {"decode", 1}});
}

TEST_CASE("whatever happens, pools stay within their bounds and the budget") {
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const auto draw = [&](std::uint32_t most) { return static_cast<std::uint32_t>(random() % (most + 1)); };
    auto pools = disaggregated();
    pools.push_back({.node = "encode", .kind = pool_kind::encode});
    pools.push_back({.node = "other", .model = "other"});
    replica_counts counts;
    std::uint32_t budget = draw(12);
    for (auto& pool : pools) {
      pool.gpus = 1 + draw(1);
      pool.min_replicas = draw(2);
      pool.max_replicas = pool.min_replicas + 1 + draw(8);
      counts[pool.node] = pool.min_replicas + draw(1);
      budget += (pool.min_replicas + 1) * pool.gpus;
    }
    auto settings = with_budget(budget);
    settings.set_policy(seed % 6 == 0 ? "dynamo" : "slo");
    settings.set_idle_delay_ms(20'000);
    scripted_fleet graph{pools, counts, settings};
    for (int second = 0; second < 400; ++second) {
      if (draw(20) == 0) {
        graph.traffic(draw(1) == 0 ? "" : "other") = {.rate = draw(1) * 1.0 * draw(60),
                                                      .input = 1.0 + draw(4000),
                                                      .output = 1.0 + draw(600),
                                                      .media = 1.0 * draw(1000),
                                                      .slow_share = draw(2) / 2.0,
                                                      .waiting = draw(1) * draw(200)};
        graph.gateways[1].is_heard = draw(5) > 0;
        graph.switches = draw(2) > 0;
        graph.scales = draw(7) > 0;
        graph.drain_seconds = static_cast<int>(draw(30));
      }
      graph.run(1);
      REQUIRE(graph.gpus_held() <= budget);
      for (const auto& pool : pools)
        REQUIRE(std::clamp(graph.wanted[pool.node], pool.min_replicas, pool.max_replicas) == graph.wanted[pool.node]);
    }
  }
}

}  // namespace
}  // namespace dynamo::test
