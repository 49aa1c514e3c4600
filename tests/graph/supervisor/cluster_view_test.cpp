#include "graph/supervisor/cluster_view.hpp"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <array>
#include <random>

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

pb::Directory directory_of(std::uint64_t process, bool crash_loop) {
  pb::Directory directory;
  directory.add_processes()->set_id(process);
  directory.add_edges()->set_from(std::to_string(process));
  directory.add_expected()->set_node("decode");
  auto& health = *directory.add_health();
  health.set_node("decode");
  health.set_restarts(process);
  health.set_crash_loop(crash_loop);
  health.set_last_failure(std::to_string(process));
  return directory;
}

}  // namespace

TEST_CASE("other hosts add their processes, expected replicas and health, but no edges") {
  cluster_view view;
  CHECK_FALSE(view.runs("decode"));
  view.update({cluster_view{}.record("there", directory_of(5, true), {{"decode", 0}})});
  CHECK(view.runs("decode"));
  CHECK_FALSE(view.runs("router"));
  const auto merged = view.merge(directory_of(2, false));
  CHECK(merged.processes_size() == 2);
  CHECK(merged.expected_size() == 2);
  CHECK(merged.edges_size() == 1);
  REQUIRE(merged.health_size() == 1);
  CHECK(merged.health(0).restarts() == 7);
  CHECK(merged.health(0).crash_loop());
  CHECK(merged.health(0).last_failure() == "5");
}

TEST_CASE("an order is obeyed once, and not by a host that starts after it") {
  cluster_view sender;
  cluster_view receiver;
  const auto news = [&] { return receiver.update({sender.record("there", {}, {})}); };
  sender.order("router", 2, 1, 0);
  CHECK(news().empty());
  sender.order("decode", 3, 2, 0);
  sender.order("decode", 4, 3, 0);
  const auto orders = news();
  REQUIRE(orders.size() == 1);
  CHECK(orders[0].replicas() == 4);
  receiver.update({});
  CHECK(news().empty());
}

TEST_CASE("hosts end with the same count, whatever their clocks and however orders cross") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    std::array<cluster_view, 3> hosts;
    std::array<std::uint32_t, 3> counts{};
    const auto hear = [&](std::size_t to, std::size_t from) {
      for (const auto& order : hosts[to].update({hosts[from].record("there", {}, {})}))
        counts[to] = order.replicas();
    };
    for (auto& host : hosts)
      host.update({});
    const auto order = [&](std::size_t at, std::uint32_t count) {
      hosts[at].order("decode", counts[at] = count, random(), static_cast<std::int64_t>(random() % 4));
    };
    const auto settle = [&] {
      for (std::size_t pair = 0; pair < 9; ++pair)
        hear(pair / 3, pair % 3);
    };
    for (std::uint32_t count = 1; count < 6; ++count) {
      order(random() % 3, count);
      hear(random() % 3, random() % 3);
    }
    settle();
    CHECK(std::ranges::count(counts, counts[0]) == 3);
    order(random() % 3, 99);
    settle();
    CHECK(std::ranges::count(counts, 99) == 3);
  }
}

TEST_CASE("an order that was given while etcd was away yields to a later one in the first listing") {
  cluster_view early;
  cluster_view late;
  early.order("decode", 2, 1, 100);
  late.order("decode", 3, 2, 200);
  CHECK(early.update({late.record("there", {}, {})}).size() == 1);
  CHECK(late.update({early.record("there", {}, {})}).empty());
}

TEST_CASE("a worker with another model is reported once for as long as it serves") {
  const auto host_with = [](const std::string& node, const std::string& model, pb::Replica::State state) {
    pb::Directory directory;
    auto& replica = *directory.add_processes()->add_replicas();
    replica.set_node(node);
    replica.set_role(pb::DECODE);
    replica.set_model(model);
    replica.set_state(state);
    return cluster_view{}.record("there", directory, {});
  };
  cluster_view view;
  const auto news = [&](const pb::Host& host) {
    view.update({host});
    return absl::StrJoin(view.new_mismatches(), "\n");
  };
  const auto other = host_with("decode", "3:a@b@./m\n", pb::Replica::READY);
  CHECK(news(other).empty());
  view.expect_models({{"decode", "1:x@"}});
  CHECK(news(other).starts_with(
      R"(the node 'decode' of the host at 'there' serves './m\n' as 'a@b', but this host's graph expects no model as 'x')"));
  CHECK(news(other).empty());
  CHECK(news(host_with("decode", "1:x@", pb::Replica::READY)).empty());
  CHECK(news(host_with("decode", "1:y@", pb::Replica::STARTING)).empty());
  CHECK_FALSE(news(other).empty());
  CHECK(
      absl::StrContains(news(host_with("extra", "9:x@", pb::Replica::READY)), "'9:x@', but this host's graph has no"));
}

}  // namespace dynamo::test
