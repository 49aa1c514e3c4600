#include <random>
#include <set>

#include "actors/weights/unfinished.hpp"
#include "graph/supervisor/reconciler_rig.hpp"
#include "transport/proto/weights.pb.h"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;
using ids = reconciler_rig::ids;

graph with_block_size(graph description, const std::string& size) {
  return description.set("prefill", "block_size", size).set("decode", "block_size", size);
}

graph with_second_model(graph description) {
  return description.node("other", "decode", {{"model", "b/model"}, {"replicas", "2"}}).edge("router -> other");
}

}  // namespace

TEST_CASE("a graph opens as a whole, and decode workers are listed before prefill workers") {
  reconciler_rig rig;
  rig.try_graph(paired_graph());
  REQUIRE(rig.live.size() == 6);
  for (const auto id : rig.of("")) {
    CHECK(rig.view.members.empty());
    CHECK(rig.expected("") == rig.of(""));
    rig.load(id);
  }
  for (const auto id : rig.of("decode")) {
    CHECK(rig.expected("") == rig.of("prefill"));
    rig.make_ready(id);
  }
  for (const auto id : rig.of(""))
    rig.make_ready(id);
  CHECK(rig.in_state("", pb::Replica::STARTING) == rig.of(""));
  rig.pass_trial();
  CHECK(rig.ready("") == rig.of(""));
}

TEST_CASE("a failure fails the first start") {
  reconciler_rig rig;
  rig.try_graph(paired_graph());
  rig.kill(rig.of("decode")[1]);
  CHECK(fails_with(rig.subject.trial_outcome().value(), "decode cannot start: it was killed"));
  CHECK(rig.live.empty());
}

TEST_CASE("a host's first start outlives the partners of its ranks") {
  reconciler_rig rig;
  rig.try_graph(paired_graph());
  const auto first = rig.of("decode");
  for (const auto id : first)
    rig.subject.on_partnered(id, 100 + id);
  rig.make_ready(first[0]);
  rig.subject.on_terminated(first[0], rig.now);
  rig.subject.on_failed(first[1], absl::CancelledError("its partners have ended"), rig.now);
  rig.step();
  CHECK(rig.of("decode").empty());
  rig.pass_trial();
  rig.cooperate();
  CHECK(rig.ready("decode").size() == 2);

  // A reload fails on all hosts, whether it changes the node or adds it.
  for (const auto& [next, name] :
       {std::pair{with_block_size(paired_graph(), "32"), "decode"}, {with_second_model(paired_graph()), "other"}}) {
    reconciler_rig running{paired_graph()};
    running.try_graph(next);
    const auto tried = running.of(name).back();
    running.subject.on_partnered(tried, 200);
    running.subject.on_failed(tried, absl::CancelledError("its partners have ended"), running.now);
    CHECK(fails_with(running.subject.trial_outcome().value(), "cannot start: its partners have ended"));
  }
}

TEST_CASE("a host that leaves between a trial and its commit has nothing to drain") {
  reconciler_rig rig;
  rig.try_graph(paired_graph());
  rig.cooperate();
  REQUIRE(rig.subject.trial_outcome() == absl::OkStatus());
  rig.subject.drain_all();
  rig.step();
  CHECK(rig.live.empty());
  CHECK(rig.subject.only_gateways_live());
}

TEST_CASE("restarts back off, become a crash loop, and recover") {
  reconciler_rig rig{paired_graph().set("decode", "replicas", "1")};
  int deaths = 0;
  for (const auto wait : {0, 100, 200, 400, 800, 1600, 3200, 6400, 12800, 25600, 25600}) {
    rig.kill(rig.of("decode").at(0));
    const bool loops = ++deaths >= 5;
    CHECK(rig.health("decode").crash_loop() == loops);
    CHECK(rig.health("decode").restarts() == deaths);
    CHECK(rig.health("decode").last_failure() == "it was killed");
    if (wait > 0) {
      CHECK(rig.expected("decode") == (loops ? ids{} : ids{0}));
      rig.pass(wait * 1ms - 1ms);
      CHECK(rig.of("decode").empty());
      rig.pass(1ms);
    }
    CHECK(rig.expected("decode") == (loops ? ids{} : rig.of("decode")));
  }
  rig.make_ready(rig.of("decode").at(0));
  rig.pass(10s - 1ms);
  CHECK(rig.health("decode").crash_loop());
  rig.pass(1ms);
  CHECK_FALSE(rig.health("decode").crash_loop());
  rig.kill(rig.of("decode").at(0));
  REQUIRE(rig.view.directory.expected_size() == 1);
  const auto& coming = rig.view.directory.expected(0);
  CHECK(coming.id() == rig.of("decode").at(0));
  CHECK(coming.pid() != 0);
  CHECK(coming.role() == pb::DECODE);
  CHECK(coming.model() == rig.live.at(coming.id()).models(0).key());
}

TEST_CASE("one slot's back-off does not delay another") {
  reconciler_rig rig{paired_graph()};
  const auto steady = rig.of("decode")[0];
  rig.kill(rig.of("decode")[1]);
  rig.kill(rig.of("decode")[1]);
  rig.kill(steady);
  CHECK(rig.of("decode").size() == 1);
}

TEST_CASE("scaling down ends what is not ready, and drains the rest until done or out of time") {
  reconciler_rig rig{paired_graph()};
  const auto first = rig.of("decode");
  CHECK_FALSE(rig.subject.scale("nowhere", 1));
  CHECK(rig.subject.scale("decode", 4));
  rig.step();
  CHECK(rig.of("decode").size() == 4);
  rig.subject.scale("decode", 2);
  rig.step();
  CHECK(rig.of("decode") == first);
  rig.finish_draining(first[0]);
  CHECK(rig.ready("decode") == first);

  rig.subject.scale("decode", 0);
  rig.step();
  CHECK(rig.draining("decode") == first);
  rig.finish_draining(first[0]);
  rig.pass(1min - 1ms);
  CHECK(rig.of("decode") == ids{first[1]});
  rig.pass(1ms);
  CHECK(rig.of("decode").empty());
  CHECK(rig.health("decode").restarts() == 0);
}

TEST_CASE("a child that is told to terminate is replaced, unless the server is stopping") {
  reconciler_rig rig{paired_graph()};
  const auto first = rig.of("decode");
  rig.subject.on_terminated(first[0], rig.now);
  rig.pass(reconciler::signal_grace);
  CHECK(rig.draining("decode") == ids{first[0]});
  CHECK(rig.expected("decode") == ids{rig.of("decode").at(2)});

  const auto before = rig.of("");
  rig.subject.on_terminated(first[1], rig.now);
  rig.subject.stop();
  rig.pass(1s);
  CHECK(rig.of("") == before);
  CHECK(rig.ready("decode") == ids{first[1]});
  rig.kill(first[1]);
  CHECK(rig.of("decode").size() == 2);

  rig.subject.drain_all();
  rig.step();
  CHECK(rig.draining("").size() == 4);
  CHECK_FALSE(rig.subject.only_gateways_live());
  rig.cooperate();
  CHECK(rig.of("") == rig.of("gateway"));
  CHECK(rig.subject.only_gateways_live());
}

TEST_CASE("a restart keeps its cores, and a latecomer takes none and does not spin") {
  reconciler_rig rig{paired_graph()};
  const auto lost = rig.live.at(rig.of("decode")[0]);
  CHECK(lost.cores_size() == 2);
  rig.kill(lost.id());
  const auto successor = rig.live.at(rig.of("decode").back());
  CHECK(std::ranges::equal(successor.cores(), lost.cores()));
  CHECK(successor.may_spin());

  rig.subject.scale("decode", 6);
  rig.step();
  rig.try_graph(paired_graph().set("prefill", "threads", "3"));
  for (const auto& [id, threads] : {std::pair{rig.of("decode").back(), 1U}, {rig.of("prefill").back(), 3U}}) {
    CHECK(rig.live.at(id).threads() == threads);
    CHECK(rig.live.at(id).cores().empty());
    CHECK_FALSE(rig.live.at(id).may_spin());
  }
}

TEST_CASE("a reload rolls only the changed nodes, one replica at a time") {
  const auto three = paired_graph().set("decode", "replicas", "3");
  reconciler_rig rig{three};
  auto others = rig.of("");
  const auto old = rig.of("decode");
  std::erase_if(others, [&](replica_id id) { return std::ranges::count(old, id) > 0; });
  rig.try_graph(graph{three}.set("decode", "max_batch", "7").set("gateway", "max_attempts", "9"));
  CHECK(rig.live.size() == others.size() + 4);
  rig.pass_trial();
  for (int round = 0; round < 3; ++round) {
    CHECK(rig.ready("decode").size() == 3);
    REQUIRE(rig.draining("decode").size() == 1);
    CHECK(rig.of("decode").size() == 4);
    rig.finish_draining(rig.draining("decode")[0]);
    CHECK(rig.draining("decode").empty());
    rig.make_ready(rig.of("decode").back());
  }
  REQUIRE(rig.of("decode").size() == 3);
  CHECK(rig.of("decode").front() > others.back());
  CHECK(std::ranges::includes(rig.ready(""), others));
}

TEST_CASE("a change to a worker's cache rolls it") {
  const auto before = paired_graph().set("decode", "disk_cache_dir", "/a");
  for (const auto& [key, text] : std::map<std::string, std::string>{
           {"disk_cache", "1GiB"}, {"disk_cache_dir", "/b"}, {"pin_quota", "0"}, {"snapshot", "false"}}) {
    reconciler_rig rig{before};
    rig.try_graph(graph{before}.set("decode", key, text));
    CHECK_MESSAGE(rig.of("decode").size() == 3, key);
    CHECK(rig.of("prefill").size() == 2);
  }
}

TEST_CASE("a trial that fails leaves the graph as it was") {
  reconciler_rig rig{paired_graph()};
  const auto before = rig.of("");
  rig.try_graph(with_second_model(with_block_size(paired_graph(), "32")).edge("router -> decode"));
  CHECK(rig.has_edge("router", "other"));
  CHECK_FALSE(rig.has_edge("router", "decode"));
  rig.make_ready(rig.of("decode").back());
  CHECK(rig.ready("") == before);
  rig.kill(rig.of("other").at(0));
  CHECK(fails_with(rig.subject.trial_outcome().value(), "other cannot start"));
  CHECK(rig.of("") == before);
  CHECK(rig.expected("").empty());
  CHECK(rig.view.directory.edges_size() == 3);
  CHECK_FALSE(rig.subject.scale("other", 1));
}

TEST_CASE("the last of an old pair stays while the new pair does not serve") {
  reconciler_rig rig{paired_graph()};
  const auto old_decode = rig.of("decode")[0];
  rig.try_graph(with_block_size(paired_graph(), "32"));
  rig.pass_trial();
  rig.kill(rig.of("prefill").back());
  rig.finish_draining(rig.draining("decode").at(0));
  rig.make_ready(rig.of("decode").back());
  CHECK(rig.ready("decode").size() == 3);
  rig.make_ready(rig.of("prefill").back());
  CHECK(rig.draining("decode") == ids{old_decode});
}

TEST_CASE("a removed node drains, and keeps its edges until it has") {
  reconciler_rig rig{with_second_model(paired_graph().edge("router -> decode"))};
  rig.try_graph(paired_graph());
  rig.pass_trial();
  CHECK(rig.draining("") == rig.of("other"));
  CHECK_FALSE(rig.has_edge("router", "decode"));
  for (const auto id : rig.of("other")) {
    CHECK(rig.has_edge("router", "other"));
    rig.finish_draining(id);
  }
  CHECK_FALSE(rig.has_edge("router", "other"));
  CHECK_FALSE(rig.subject.counts().contains("other"));
}

TEST_CASE("a node that is renamed keeps its capacity") {
  const auto named = [](const std::string& name) {
    const auto front = graph{}.model("a/model").node("gateway", "gateway").node("router", "router");
    return graph{front}.node(name, "decode", {{"replicas", "6"}}).edge("gateway -> router -> " + name);
  };
  reconciler_rig rig{named("before")};
  rig.try_graph(named("after"));
  CHECK(rig.ready("before").size() == 6);
  rig.pass_trial();
  CHECK(rig.draining("before").size() == 6);
  CHECK(rig.ready("after").size() == 6);
}

TEST_CASE("a load that outlasts its start_timeout fails a trial, and is tried again otherwise") {
  const auto hasty = paired_graph().set("decode", "start_timeout", "5s").set("router", "start_timeout", "1s");
  reconciler_rig rig;
  rig.try_graph(hasty);
  rig.load(rig.of("router").at(0));
  rig.pass(5s - 1ms);
  CHECK_FALSE(rig.subject.trial_outcome());
  rig.pass(1ms);
  CHECK(fails_with(rig.subject.trial_outcome().value(),
                   "decode cannot start: it has not loaded within its start_timeout of 5000ms"));
  CHECK(rig.live.empty());

  rig.adopt(hasty);
  rig.kill(rig.of("decode")[0]);
  const auto stuck = rig.of("decode").back();
  rig.pass(6s);
  CHECK(rig.of("decode").back() > stuck);
  CHECK(rig.of("decode").size() == 2);
  CHECK(rig.health("decode").restarts() == 2);
}

TEST_CASE("a count that was set by hand lasts until the file's changes") {
  reconciler_rig rig;
  rig.try_graph(paired_graph());
  CHECK(rig.subject.scale("decode", 5));
  rig.pass_trial();
  rig.adopt(paired_graph().set("decode", "max_batch", "7"));
  CHECK(rig.ready("decode").size() == 5);
  const auto before = rig.of("decode");
  rig.adopt(paired_graph().set("decode", "max_batch", "7").set("decode", "replicas", "3"));
  CHECK(rig.ready("decode") == ids{before.begin(), before.begin() + 3});
}

TEST_CASE("a node cannot change its kind") {
  reconciler_rig rig{paired_graph()};
  const auto swapped = graph{}.node("gateway", "gateway").node("router", "router").node("prefill", "decode");
  const auto plan = plan_of(graph{swapped}.model("a/model").edge("gateway -> router -> prefill"));
  CHECK(fails_with(rig.subject.begin_trial(plan), "'prefill' cannot change its kind"));
  rig.adopt(paired_graph());
  CHECK(rig.of("").back() == 6);
}

TEST_CASE("after any history the replicas converge on the last graph") {
  const std::vector plans{plan_of(paired_graph()), plan_of(with_block_size(paired_graph(), "32")),
                          plan_of(with_second_model(paired_graph())),
                          plan_of(paired_graph().set("decode", "replicas", "4").set("router", "max_queue", "1"))};
  for (unsigned seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const bool faults = seed % 2 == 1;
    reconciler_rig rig{paired_graph()};
    const host_plan* running = plans.data();
    const host_plan* tried = nullptr;
    std::map<std::string, std::uint32_t> wanted = rig.subject.counts();
    const auto conclude = [&] {
      if (tried == nullptr || !rig.subject.trial_outcome())
        return;
      if (rig.subject.trial_outcome()->ok()) {
        std::map<std::string, std::uint32_t> counts;
        for (const auto& [recipe, replicas] : tried->nodes) {
          const auto& name = recipe.node().name();
          const bool same_count = std::ranges::any_of(running->nodes, [&](const node_plan& before) {
            return before.recipe.node().name() == name && before.replicas == replicas;
          });
          counts[name] = same_count ? wanted[name] : replicas;
        }
        wanted = counts;
        running = tried;
        rig.subject.commit();
      }
      tried = nullptr;
    };

    for (int turn = 0; turn < 200; ++turn) {
      const auto all = rig.of("");
      const auto id = all[random() % all.size()];
      const auto node = rig.live.at(id).node().name();
      const auto dice = random() % 20;
      if (dice < 9) {
        rig.make_ready(id);
      } else if (dice < 13) {
        rig.finish_draining(id);
      } else if (dice < 15) {
        conclude();
      } else if (dice == 15 && tried == nullptr) {
        tried = &plans[random() % plans.size()];
        REQUIRE(rig.subject.begin_trial(*tried).ok());
      } else if (dice == 16 && node != "gateway" && wanted.contains(node)) {
        CHECK(rig.subject.scale(node, wanted[node] = 1 + random() % 4));
      } else if (dice == 17 && faults && node != "gateway") {
        rig.kill(id);
      } else if (dice == 18 && faults && node != "gateway") {
        rig.subject.on_terminated(id, rig.now);
      } else {
        rig.pass(random() % 3000 * 1ms);
      }
      rig.step();

      auto accounted = rig.expected("");
      for (const auto& member : rig.view.members)
        accounted.push_back(member.id());
      std::erase(accounted, 0);
      CHECK(std::set(accounted.begin(), accounted.end()).size() == accounted.size());
      CHECK(std::ranges::all_of(accounted, [&](replica_id each) { return rig.live.contains(each); }));
      for (const auto& [name, count] : wanted) {
        const auto coming = rig.expected(name).size() + rig.in_state(name, pb::Replica::STARTING).size();
        CHECK(
            (rig.ready(name).size() + coming >= count || rig.health(name).crash_loop() || !rig.draining(name).empty()));
        CHECK((rig.ready(name).size() + coming > 0 || rig.health(name).crash_loop()));
        CHECK((faults || !rig.ready(name).empty()));
      }
    }

    for (int round = 0; round < 3; ++round) {
      rig.cooperate();
      conclude();
      rig.step();
      rig.pass(30s);
    }
    CHECK(rig.subject.counts() == wanted);
    CHECK(rig.ready("") == rig.of(""));
    CHECK(rig.expected("").empty());
    CHECK(rig.view.directory.edges_size() == running->edges.size());
    std::size_t total = 0;
    for (const auto& planned : running->nodes) {
      const auto& name = planned.recipe.node().name();
      total += wanted[name];
      CHECK(rig.of(name).size() == wanted[name]);
      for (const auto id : rig.of(name))
        CHECK(rig.live.at(id).node().SerializeAsString() == planned.recipe.node().SerializeAsString());
    }
    CHECK(rig.live.size() == total);
  }
}

TEST_CASE("workers can give and seek weights while their trial loads, and only a download escapes start_timeout") {
  reconciler_rig rig;
  rig.try_graph(paired_graph().set("decode", "start_timeout", "1s"));
  const auto announce = [&](replica_id id, pb::WeightsKey::Standing standing) {
    pb::WeightsKey key;
    key.set_standing(standing);
    pb::Replica record;
    record.set_id(id);
    record.set_model("model");
    record.set_weights_key(key.SerializeAsString());
    if (standing == pb::WeightsKey::CHECKED)
      record.mutable_kv_format();
    rig.subject.on_started(record);
    rig.step();
  };
  CHECK(rig.live.at(rig.of("decode")[0]).may_calibrate());
  CHECK_FALSE(rig.subject.has_weights("model"));
  announce(rig.of("prefill")[0], pb::WeightsKey::CHECKED);
  CHECK(rig.subject.has_weights("model"));
  announce(rig.of("decode")[0], pb::WeightsKey::DOWNLOADS);

  SUBCASE("downloading") {
    announce(rig.of("decode")[1], pb::WeightsKey::DOWNLOADS);
    rig.pass(1min);
    CHECK(std::ranges::count_if(rig.view.members, is_unfinished) == 3);
    rig.pass_trial();
    CHECK(std::ranges::none_of(rig.view.members, is_unfinished));
    rig.kill(rig.of("decode")[0]);
    CHECK_FALSE(rig.live.at(rig.of("decode")[1]).may_calibrate());
  }
  SUBCASE("loading") {
    announce(rig.of("decode")[1], pb::WeightsKey::LOADS);
    rig.pass(1s);
    CHECK(fails_with(rig.subject.trial_outcome().value_or(absl::OkStatus()), "start_timeout"));
  }
}

TEST_CASE("a model that has been downloaded since the start does not roll its workers") {
  auto absent = plan_of(paired_graph()).nodes.back().recipe;
  auto found = absent;
  found.mutable_models(0)->set_folder("/cache/one");
  auto moved = absent;
  moved.mutable_models(0)->set_folder("/cache/two");
  CHECK(same_recipe(absent, found));
  CHECK_FALSE(same_recipe(found, moved));
}

}  // namespace dynamo::test
