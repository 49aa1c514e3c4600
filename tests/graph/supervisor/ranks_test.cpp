#include <fmt/format.h>

#include <random>
#include <set>

#include "../file/sample.hpp"
#include "graph/supervisor/gpus.hpp"
#include "graph/supervisor/rank_meeting.hpp"
#include "reconciler_rig.hpp"

namespace dynamo::test {
namespace {

using kind = rank_meeting::news::kind;

/// Hosts that see one another's shares late.
struct meeting_rig {
  explicit meeting_rig(int count) : meetings(count), listed(count) {}

  void step(std::size_t host) {
    auto others = listed;
    others.erase(others.begin() + static_cast<std::ptrdiff_t>(host));
    for (const auto& news : meetings[host].update(others))
      REQUIRE(heard[news.share].insert(news.what).second);
  }

  void publish(std::size_t host) {
    const auto shares = meetings[host].shares();
    listed[host].mutable_shares()->Assign(shares.begin(), shares.end());
  }

  void settle() {
    for (std::size_t turn = 0; turn < 20 * meetings.size(); ++turn) {
      step(turn % meetings.size());
      publish(turn % meetings.size());
    }
  }

  std::vector<rank_meeting> meetings;
  std::vector<pb::Host> listed;
  std::map<replica_id, std::set<kind>> heard;
};

absl::StatusOr<host_plan> plan_on(const absl::StatusOr<int>& gpus, const std::string& yaml) {
  const auto spec = must(spec_of(yaml));
  auto plan = plan_host(spec, must(local_nodes(spec, {})));
  DYNAMO_RETURN_IF_ERROR(settle_devices(plan, [&] { return gpus; }, /*can_start_children=*/true));
  return plan;
}

}  // namespace

TEST_CASE("however their news is delayed, shares on different hosts end up in groups that agree") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const int span = 2 + static_cast<int>(seed % 2);
    meeting_rig rig{span * (1 + static_cast<int>(seed / 2 % 2))};
    const auto add = [&](rank_meeting& host) { host.add(1 + random(), "recipe", span); };
    const auto replace_broken = [&] {
      bool found = false;
      for (auto& host : rig.meetings) {
        for (const auto& share : host.shares()) {
          if (rig.heard[share.id()].contains(kind::broken)) {
            found = true;
            host.remove(share.id());
            add(host);
          }
        }
      }
      return found;
    };
    std::ranges::for_each(rig.meetings, add);
    for (int turn = 0; turn < 60; ++turn) {
      rig.step(random() % rig.meetings.size());
      rig.publish(random() % rig.meetings.size());
    }
    rig.settle();
    for (int rounds = 0; replace_broken(); rig.settle())
      REQUIRE(++rounds < 5);
    std::map<std::vector<replica_id>, int> groups;
    for (const auto& host : rig.listed) {
      const auto& share = host.shares(0);
      REQUIRE((rig.heard[share.id()] == std::set{kind::formed}));
      ++groups[{share.members().begin(), share.members().end()}];
    }
    for (const auto& [members, count] : groups)
      REQUIRE(count == span);
  }
}

TEST_CASE("a group hears of its cards, its leader's readiness, and the two ways of ending") {
  for (const bool warns : {true, false}) {
    meeting_rig rig{3};
    rig.meetings[0].add(1, "recipe", 2);
    rig.meetings[1].add(2, "another recipe", 2);
    rig.settle();
    CHECK(rig.heard.empty());
    rig.meetings[2].add(3, "recipe", 2);
    rig.settle();
    rig.meetings[0].find(1)->add_cards();
    rig.settle();
    CHECK((rig.heard[3] == std::set{kind::formed}));
    rig.meetings[2].find(3)->add_cards();
    rig.meetings[0].find(1)->set_ready(true);
    rig.meetings[0].find(1)->set_leaving(warns);
    rig.settle();
    CHECK((rig.heard[1] == std::set{kind::formed, kind::carded}));
    rig.meetings[0].remove(1);
    rig.settle();
    CHECK(rig.heard[3].contains(kind::ready));
    CHECK(rig.heard[3].contains(kind::leaving) == warns);
    CHECK(rig.heard[3].contains(kind::left) == warns);
    CHECK(rig.heard[3].contains(kind::broken) != warns);
  }
}

TEST_CASE("keys of parallelism and devices that cannot work are refused") {
  check_errors({
      {with_keys("decode", "device: gpu"), "auto, cpu, cuda, or one GPU such as cuda:0"},
      {with_keys("decode", "device: 'cuda:x'"), "cuda:0"},
      {with_keys("decode", "device: cpu", with_engine("sim")), "works only with 'engine: native, vllm"},
      {with_keys("decode", "tensor_parallel: 2", with_engine("echo")), "does not work with the echo engine"},
      {with_keys("decode", "tensor_parallel: 2, placement: thread"), "each rank is a process"},
      {with_keys("decode", "data_parallel: 2, peer_weights: true"), "peer_weights does not work with data_parallel"},
      {with_keys("decode", "tensor_parallel: 4, hosts: 3"), "hosts 3 does not divide the 4 ranks"},
      {with_keys("decode", "tensor_parallel: 64, data_parallel: 64"), "at most 1024 ranks"},
      {with_keys("decode", "tp: 2"), "did you mean 'tensor_parallel'"},
  });
  const auto missing = absl::NotFoundError("this host has no NVIDIA driver");
  CHECK(fails_with(plan_on(missing, with_keys("decode", "device: cuda")).status(),
                   "no GPU can be used: this host has no"));
  CHECK(fails_with(plan_on(2, with_keys("decode", "device: 'cuda:2'")).status(),
                   "needs GPU 2, but this host has GPUs 0 to 1"));
  CHECK(fails_with(plan_on(1, with_keys("decode", "tensor_parallel: 2")).status(),
                   "needs GPUs 0 to 1, but this host has only GPU 0"));
  const auto on_cpu = must(plan_on(missing, sample)).nodes.back().recipe.node();
  CHECK((on_cpu.worker().device().kind() == pb::Device::CPU && on_cpu.placement() == pb::THREAD));
}

TEST_CASE("replicas get GPUs of their own while there are any, and know how many share them") {
  const auto launches = [](int gpus, const std::string& yaml) {
    reconciler_rig rig;
    REQUIRE(rig.subject.begin_trial(must(plan_on(gpus, yaml))).ok());
    rig.step();
    std::multiset<std::string> seen;
    for (const auto& [id, order] : rig.live) {
      if (order.gpus().empty())
        continue;
      CHECK(order.node().placement() == pb::PROCESS);
      seen.insert(fmt::format("{} {} /{}", order.node().name(), fmt::join(order.gpus(), ","), order.gpu_sharers()));
    }
    return fmt::format("{}", fmt::join(seen, "; "));
  };
  const auto yaml = with_keys("prefill", "tensor_parallel: 2", with_keys("decode", "replicas: 2"));
  CHECK(launches(4, yaml) == "decode 2 /1; decode 3 /1; prefill 0,1 /1");
  CHECK(launches(2, yaml) == "decode 0 /2; decode 1 /2; prefill 0,1 /2");
  CHECK(launches(4, with_keys("decode", "device: 'cuda:1'", yaml)) == "decode 1 /2; decode 1 /2; prefill 2,3 /1");
  CHECK(launches(4, with_keys("decode", "device: cpu", yaml)) == "prefill 0,1 /1");
}

}  // namespace dynamo::test
