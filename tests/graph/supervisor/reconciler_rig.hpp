#pragma once

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "actors/sleeping_pool.hpp"
#include "graph/api/access.hpp"
#include "graph/supervisor/reconciler.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

/// gateway -> router -> prefill -> decode, with two replicas of each worker.
inline graph paired_graph() {
  return graph{}
      .model("a/model")
      .node("gateway", "gateway")
      .node("router", "router")
      .node("prefill", "prefill", {{"replicas", "2"}})
      .node("decode", "decode", {{"replicas", "2"}, {"restart_backoff", "100ms"}, {"drain_timeout", "1m"}})
      .edge("gateway -> router -> prefill -> decode");
}

inline host_plan plan_of(const graph& description) {
  const auto spec = api_access::spec(description);
  return plan_host(spec, must(local_nodes(spec, {})));
}

/// A reconciler on a virtual clock, and the replicas that it has launched and not ended.
class reconciler_rig {
public:
  using ids = std::vector<replica_id>;

  reconciler_rig() { spdlog::set_level(spdlog::level::off); }
  explicit reconciler_rig(const graph& description) : reconciler_rig{} { adopt(description); }
  reconciler_rig(const reconciler_rig&) = delete;
  reconciler_rig& operator=(const reconciler_rig&) = delete;
  ~reconciler_rig() { spdlog::set_level(log_level_); }

  void step() {
    auto actions = subject.step(now);
    for (auto& order : actions.launch) {
      subject.on_spawned(order.id(), static_cast<int>(order.id()));
      REQUIRE(live.emplace(order.id(), order).second);
    }
    for (const auto id : actions.end)
      REQUIRE(live.erase(id) == 1);
    view = subject.view();
    REQUIRE(subject.next_step() > now);
  }

  void pass(time_point::duration time) {
    const auto end = now + time;
    while (now < end) {
      now = std::min(end, subject.next_step());
      step();
    }
  }

  void load(replica_id id) {
    pb::Replica record;
    record.set_id(id);
    record.set_node(live.at(id).node().name());
    record.set_role(live.at(id).node().role());
    subject.on_started(record);
    step();
  }

  void make_ready(replica_id id) {
    load(id);
    subject.on_ready(id, now);
    step();
  }

  void kill(replica_id id) {
    subject.on_failed(id, absl::AbortedError("it was killed"), now);
    step();
  }

  void finish_draining(replica_id id) {
    subject.on_drained(id);
    step();
  }

  /// Every replica does what it is expected to, until nothing is left to do.
  void cooperate() {
    for (auto before = ids{}; before != of("");) {
      before = of("");
      for (const auto id : before)
        if (live.contains(id))
          make_ready(id);
      for (const auto id : in_state("", pb::Replica::DRAINING))
        finish_draining(id);
    }
  }

  void try_graph(const graph& description) {
    REQUIRE(subject.begin_trial(plan_of(description)).ok());
    step();
  }

  void pass_trial() {
    for (const auto id : of(""))
      if (live.contains(id))
        make_ready(id);
    REQUIRE(subject.trial_outcome() == absl::OkStatus());
    subject.commit();
    step();
  }

  void adopt(const graph& description) {
    try_graph(description);
    pass_trial();
    cooperate();
  }

  /// Oldest first. An empty name is every node, here and below.
  ids of(std::string_view node) const {
    ids found;
    for (const auto& [id, order] : live)
      if (node.empty() || order.node().name() == node)
        found.push_back(id);
    return found;
  }

  ids in_state(std::string_view node, pb::Replica::State state) const {
    ids found;
    for (const auto& member : view.members)
      if ((node.empty() || member.node() == node) && member.state() == state)
        found.push_back(member.id());
    std::ranges::sort(found);
    return found;
  }

  ids ready(std::string_view node) const { return in_state(node, pb::Replica::READY); }
  ids draining(std::string_view node) const { return in_state(node, pb::Replica::DRAINING); }

  ids expected(std::string_view node) const {
    ids found;
    for (const auto& each : view.directory.expected())
      if (node.empty() || each.node() == node)
        found.push_back(each.id());
    return found;
  }

  pb::NodeHealth health(std::string_view node) const {
    for (const auto& each : view.directory.health())
      if (each.node() == node)
        return each;
    return {};
  }

  bool sleeps(std::string_view node) const {
    return std::ranges::any_of(view.directory.expected(),
                               [&](const pb::Replica& each) { return each.node() == node && is_sleeping_pool(each); });
  }

  bool has_edge(std::string_view from, std::string_view to) const {
    const auto& edges = view.directory.edges();
    return std::any_of(edges.begin(), edges.end(), [&](const auto& e) { return e.from() == from && e.to() == to; });
  }

  reconciler subject{{.cores = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}},
                     [last = replica_id{0}]() mutable { return ++last; }};
  time_point now = time_point{} + std::chrono::hours{1};
  std::map<replica_id, pb::Launch> live;
  reconciler::snapshot view;

private:
  spdlog::level::level_enum log_level_ = spdlog::get_level();
};

}  // namespace dynamo::test
