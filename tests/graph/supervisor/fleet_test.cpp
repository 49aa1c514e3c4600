// The planner's keys, and what it asks of the reconciler and of a cluster.
#include "actors/route_map.hpp"
#include "graph/file/sample.hpp"
#include "graph/supervisor/cluster_view.hpp"
#include "graph/supervisor/reconciler_rig.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

std::string with_planner(const std::string& keys = "policy: slo", const std::string& text = sample) {
  return edited("edges:", "  planner: { kind: planner, " + keys + " }\nedges:", text);
}

graph planned_graph() {
  return paired_graph().node("planner", "planner");
}

void scale_to_zero(reconciler_rig& rig) {
  rig.subject.scale("decode", 0);
  rig.step();
  rig.cooperate();
}

pb::Directory listing(std::uint64_t process, const std::string& node = {}, pb::Role role = pb::DECODE) {
  pb::Directory directory;
  auto& main = *directory.add_processes();
  main.set_id(process);
  main.set_born_us(static_cast<std::int64_t>(process));
  if (!node.empty()) {
    auto& replica = *main.add_replicas();
    replica.set_node(node);
    replica.set_role(role);
    replica.set_state(pb::Replica::READY);
  }
  return directory;
}

}  // namespace

TEST_CASE("a planner's mistakes are named") {
  const auto bounded = [](const std::string& keys, const std::string& planner = "policy: slo") {
    return with_planner(planner, with_keys("decode", keys));
  };
  check_errors({
      {edited("edges:", "  other: { kind: planner }\nedges:", with_planner()), "g:9: a graph has at most one planner"},
      {with_planner() + "  - router -> planner\n", "no request passes through a planner"},
      {with_planner() + "  - planner -> decode\n", "no request passes through a planner"},
      {with_planner("replicas: 2"), "a planner has 1 replica, or 0"},
      {with_planner("placement: process"), "its placement must be thread"},
      {with_planner("policy: cost"), "expected slo or dynamo"},
      {with_planner("min_replicas: 0"), "a key of an encode, prefill or decode node, not of a planner"},
      {bounded("min_replicas: 3, max_replicas: 2"), "a min_replicas of 3, which is more than its max_replicas of 2"},
      {bounded("replicas: 3, max_replicas: 2"), "starts with 3 replicas, which is more than its max_replicas of 2"},
      {bounded("replicas: 1, min_replicas: 2"), "fewer than its min_replicas of 2"},
      {bounded("min_replicas: 4", "gpu_budget: 4"), "a gpu_budget of 4 is less than the 5 that the workers need"},
      {bounded("min_replicas: 0", "gpu_budget: 1"), "a gpu_budget of 1 is less than the 2"},
      {bounded("replicas: 4", "gpu_budget: 4"), "a gpu_budget of 4 is less than the 5 that the workers start with"},
  });
  CHECK(spec_of(bounded("replicas: 3, max_replicas: 2", "replicas: 0")).ok());
}

TEST_CASE("a pool with no max_replicas is bounded by the budget, or else by a few replicas") {
  const auto most = [](const std::string& text) { return must(spec_of(text)).nodes(3).max_replicas(); };
  CHECK(most(with_planner()) == 8);
  CHECK(most(with_planner("policy: slo", with_keys("decode", "replicas: 20"))) == 20);
  CHECK(most(with_planner("gpu_budget: 50")) == 1024);
}

TEST_CASE("a reassigned worker keeps its id, outlasts a reload, and restarts as its new node") {
  reconciler_rig rig{paired_graph()};
  const auto before = rig.of("");
  const auto moved = rig.ready("decode").back();
  REQUIRE(rig.subject.reassign("decode", "prefill").ok());
  rig.step();
  rig.adopt(paired_graph().set("decode", "min_replicas", "0"));
  CHECK(rig.of("") == before);
  CHECK(rig.ready("prefill").size() == 3);
  CHECK(std::ranges::find(rig.view.members, moved, &pb::Replica::id)->role() == pb::PREFILL);
  CHECK(rig.subject.counts() ==
        std::map<std::string, std::uint32_t>{{"gateway", 1}, {"router", 1}, {"prefill", 3}, {"decode", 1}});

  rig.kill(moved);
  rig.cooperate();
  CHECK(rig.of("prefill").size() == 3);
  CHECK(rig.of("decode").size() == 1);
}

TEST_CASE("a refused reassignment says why, and changes nothing") {
  const auto refuses = [](reconciler_rig& rig, const std::string& to, const std::string& cause) {
    const auto before = rig.subject.counts();
    CHECK(fails_with(rig.subject.reassign("decode", to), cause));
    CHECK(rig.subject.counts() == before);
  };
  for (const auto& [key, value] : {std::pair{"placement", "process"}, {"kv_cache", "1GiB"}, {"max_batch", "3"}}) {
    reconciler_rig unlike{paired_graph().set("decode", key, value)};
    refuses(unlike, "prefill", std::string{"differ in "} + key);
  }
  reconciler_rig rig{paired_graph()};
  refuses(rig, "router", "no worker node 'router'");
  refuses(rig, "decode", "to itself");
  for (const auto id : rig.of("decode"))
    rig.kill(id);
  refuses(rig, "prefill", "no ready replica");
  rig.cooperate();
  rig.try_graph(paired_graph().set("router", "max_queue", "1"));
  refuses(rig, "prefill", "on trial");
}

TEST_CASE("a pool sleeps from its count of zero until a replica serves or fails, and only under a planner that acts") {
  for (const auto& unplanned : {paired_graph(), planned_graph().set("planner", "advise_only", "true")}) {
    reconciler_rig rig{unplanned};
    scale_to_zero(rig);
    CHECK_FALSE(rig.sleeps("decode"));
  }
  CHECK(reconciler_rig{planned_graph().set("decode", "replicas", "0")}.sleeps("decode"));

  reconciler_rig rig{planned_graph()};
  CHECK_FALSE(rig.sleeps("decode"));
  scale_to_zero(rig);
  rig.subject.scale("decode", 1);
  rig.pass(10min);
  CHECK(rig.sleeps("decode"));
  SUBCASE("it serves") {
    rig.cooperate();
    rig.pass(2s);
  }
  SUBCASE("it fails") {
    rig.kill(rig.of("decode").front());
  }
  SUBCASE("the server stops") {
    rig.subject.stop();
    rig.step();
  }
  CHECK_FALSE(rig.sleeps("decode"));
}

TEST_CASE("a sleeping pool is no way to a worker once the planner is gone") {
  reconciler_rig rig{planned_graph()};
  scale_to_zero(rig);
  const auto may_wake = [&] {
    pb::Topology seen;
    seen.mutable_replicas()->Assign(rig.view.members.begin(), rig.view.members.end());
    *seen.mutable_expected() = rig.view.directory.expected();
    *seen.mutable_edges() = rig.view.directory.edges();
    const auto model = rig.live.at(rig.of("prefill").front()).node().model();
    for (auto& replica : *seen.mutable_replicas())
      replica.set_model(model);
    const route_map map{topology{seen}};
    return map.has_path(*map.members().with_role(pb::GATEWAY).front(), model, standing::asleep);
  };
  CHECK(may_wake());
  rig.subject.scale("planner", 0);
  rig.step();
  CHECK_FALSE(may_wake());
}

TEST_CASE("a reload gives the graph to a new planner, and only one may act at any time") {
  reconciler_rig rig{planned_graph()};
  const auto first = rig.subject.planner();
  const auto workers = rig.of("decode");
  CHECK(rig.of("planner") == std::vector{first});
  rig.try_graph(planned_graph().set("decode", "max_replicas", "3"));
  const auto second = rig.of("planner").back();
  rig.make_ready(second);
  CHECK(rig.subject.planner() == first);
  rig.pass_trial();
  CHECK(rig.subject.planner() == second);
  CHECK(rig.of("planner") == std::vector{second});
  CHECK(rig.live.at(second).graph().nodes(3).max_replicas() == 3);
  CHECK(rig.of("decode") == workers);
  rig.subject.stop();
  CHECK(rig.subject.planner() == 0);
  rig.step();
  CHECK(rig.of("planner").empty());
}

TEST_CASE("a reload that leaves nobody to wake a pool gives it its replicas back") {
  for (const auto& unplanned : {paired_graph(), planned_graph().set("planner", "advise_only", "true")}) {
    reconciler_rig rig{planned_graph()};
    scale_to_zero(rig);
    rig.adopt(unplanned);
    CHECK(rig.ready("decode").size() == 2);
  }
}

TEST_CASE("a reload tries the new workers of a sleeping pool, and leaves it asleep") {
  reconciler_rig rig{planned_graph()};
  scale_to_zero(rig);
  rig.try_graph(planned_graph().set("decode", "max_batch", "3"));
  REQUIRE(rig.of("decode").size() == 1);
  SUBCASE("they fail") {
    rig.kill(rig.of("decode").front());
    CHECK(fails_with(rig.subject.trial_outcome().value_or(absl::OkStatus()), "decode cannot start"));
  }
  SUBCASE("they start") {
    rig.pass_trial();
  }
  rig.cooperate();
  CHECK(rig.of("decode").empty());
  CHECK(rig.sleeps("decode"));
}

TEST_CASE("a planner's count is divided among the hosts that run the node, and moves no replica") {
  cluster_view view;
  view.update({view.record("a", listing(1), {{"decode", 4}}), view.record("b", listing(2), {{"router", 1}})});
  using shares = cluster_view::shares;
  CHECK(view.divide("decode", 5, {{3, 1}}) == shares{{1, 4}, {3, 1}});
  CHECK(view.divide("decode", 7, {{3, 1}}) == shares{{1, 4}, {3, 3}});
  CHECK(view.divide("decode", 3, {{3, 1}}) == shares{{1, 2}, {3, 1}});
  CHECK(view.divide("decode", 0, {{3, 1}}) == shares{{1, 0}, {3, 0}});
  CHECK(view.divide("prefill", 2, {}).empty());
}

TEST_CASE("the oldest host with a ready planner leads") {
  cluster_view view;
  view.update({view.record("a", listing(1, "decode"), {}), view.record("b", listing(5, "planner", pb::PLANNER), {})});
  CHECK_FALSE(view.has_senior_planner(listing(4).processes(0)));
  CHECK(view.has_senior_planner(listing(6).processes(0)));
}

TEST_CASE("a pool that is empty on one host does not sleep while another host serves it") {
  auto empty = listing(1);
  *empty.add_expected() = sleeping_pool(must(spec_of(sample)).nodes(3));
  cluster_view view;
  view.update({view.record("there", listing(2, "router"), {})});
  CHECK(view.merge(empty).expected_size() == 1);
  view.update({view.record("there", listing(2, "decode"), {})});
  CHECK(view.merge(empty).expected_size() == 0);
  view.update({view.record("there", empty, {})});
  CHECK(view.merge(listing(2, "decode")).expected_size() == 0);
}

}  // namespace dynamo::test
