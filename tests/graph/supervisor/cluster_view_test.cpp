#include "graph/supervisor/cluster_view.hpp"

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
  sender.order("router", 2, 1);
  CHECK(news().empty());
  sender.order("decode", 3, 2);
  sender.order("decode", 4, 3);
  const auto orders = news();
  REQUIRE(orders.size() == 1);
  CHECK(orders[0].replicas() == 4);
  receiver.update({});
  CHECK(news().empty());

  int obeyed = 0;
  for (std::uint64_t id = 10; id < 17010; ++id) {
    sender.order("decode", 1, id);
    obeyed += static_cast<int>(news().size());
  }
  CHECK(obeyed == 17000);
}

}  // namespace dynamo::test
