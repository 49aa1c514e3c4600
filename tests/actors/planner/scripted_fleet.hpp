#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "actors/image_traffic.hpp"
#include "actors/planner/planner.hpp"
#include "actors/worker_status.hpp"
#include "support/captured_log.hpp"

namespace dynamo::test {

/// A planner among replicas that only start and drain, and gateways that report an even load.
class scripted_fleet final : public fleet {
public:
  /// With these, 10 requests a second of 1,000 tokens in and 100 out keep about one prefill replica busy.
  static constexpr step_costs costs{.step = 0.01, .stream = 4e-4, .prompt_token = 9e-5};

  struct load {
    double rate = 0;
    double input = 1000;
    double output = 100;
    double media = 0;
    double slow_share = 0.03;  ///< Those that miss the SLO. So many leave the correction as it is.
    std::uint32_t waiting = 0;
  };

  struct gateway {
    std::map<std::string, load> loads;  ///< By model.
    bool is_heard = true;
    std::map<std::string, pb::ModelTraffic> sums;
  };

  static pb::PlannerSettings defaults() {
    pb::PlannerSettings settings;
    settings.set_policy("slo");
    settings.set_interval_ms(1000);
    settings.set_scale_down_delay_ms(30'000);
    settings.set_idle_delay_ms(120'000);
    return settings;
  }

  scripted_fleet(std::vector<pool_spec> pools, replica_counts counts, const pb::PlannerSettings& settings = defaults())
      : wanted{std::move(counts)},
        pools_{std::move(pools)},
        core_{pools_, settings, *this, [this](const planner_decision& each) { decisions.push_back(each); }} {
    reconcile(0);
    publish();
  }

  replica_counts counts() override { return wanted; }
  bool is_led_from_here() override { return leads; }

  absl::Status scale(const std::string& node, std::uint32_t replicas) override {
    if (!scales)
      return absl::FailedPreconditionError("a reload is under way");
    wanted[node] = replicas;
    reconcile(start_seconds);
    return absl::OkStatus();
  }

  absl::Status reassign(const std::string& from, const std::string& to) override {
    const auto found =
        std::ranges::find_if(replicas_, [&](const replica& each) { return each.node == from && is_ready(each); });
    if (!switches || found == replicas_.end())
      return absl::FailedPreconditionError("they are not alike");
    found->node = to;
    --wanted[from];
    ++wanted[to];
    return absl::OkStatus();
  }

  load& traffic(const std::string& model = {}) { return gateways[1].loads[model]; }

  void run(int seconds) {
    for (int left = seconds; left > 0; --left) {
      ++second_;
      replicas_.remove_if([&](const replica& each) { return each.drains && each.due <= second_; });
      reconcile(start_seconds);
      publish();
      for (auto& [id, each] : gateways) {
        for (const auto& [key, offered] : reported(each))
          count(each.sums[key], key, offered);
        report(id);
      }
      core_.observe(now());
      core_.decide(now());
    }
  }

  void report(replica_id id) {
    auto& from = gateways.at(id);
    pb::Traffic traffic;
    traffic.set_seconds(second_ + 1000.0 * static_cast<double>(id));
    traffic.mutable_slo()->set_ttft_ms(2000);
    traffic.mutable_slo()->set_itl_ms(50);
    for (const auto& [model, offered] : reported(from)) {
      auto& added = *traffic.add_models() = from.sums[model];
      added.set_model(model);
      added.set_waiting(offered.waiting);
      added.set_waiting_tokens(static_cast<std::uint64_t>(offered.waiting * offered.input));
      added.set_in_flight(offered.waiting + (offered.rate > 0 ? 1 : 0));
    }
    if (from.is_heard)
      core_.on_traffic(id, traffic, now());
  }

  /// With those that start or drain.
  std::uint32_t gpus_held() const {
    std::uint32_t gpus = 0;
    for (const auto& each : replicas_)
      gpus += std::ranges::find(pools_, each.node, &pool_spec::node)->gpus;
    return gpus;
  }

  captured_log log;
  replica_counts wanted;
  std::map<replica_id, gateway> gateways{{1, {}}};
  std::vector<planner_decision> decisions;
  int start_seconds = 10;
  int drain_seconds = 5;
  bool leads = true;
  bool scales = true;
  bool switches = true;

private:
  struct replica {
    replica_id id = 0;
    std::string node;
    int due = 0;  // The second at which it is ready, or has drained.
    bool drains = false;
  };

  time_point now() const { return time_point{std::chrono::seconds{second_}}; }
  bool is_ready(const replica& each) const { return !each.drains && each.due <= second_; }

  static std::map<std::string, load> reported(const gateway& from) {
    auto loads = from.loads;
    for (const auto& [model, offered] : from.loads) {
      auto& images = loads[image_traffic_key(model)];
      if (offered.media > 0) {
        images = offered;
        images.input = offered.media;
      }
    }
    return loads;
  }

  void reconcile(int delay) {
    for (const auto& pool : pools_) {
      std::uint32_t kept = 0;
      for (auto& each : replicas_)
        if (each.node == pool.node && !each.drains && ++kept > wanted[pool.node])
          each = {each.id, each.node, second_ + (is_ready(each) ? drain_seconds : 0), true};
      for (; kept < wanted[pool.node]; ++kept)
        replicas_.push_back({++last_id_, pool.node, second_ + delay});
    }
  }

  void publish() {
    pb::Topology members;
    for (const auto& [id, each] : gateways)
      members.add_replicas()->set_id(id);
    for (const auto& each : replicas_) {
      auto& record = each.drains || is_ready(each) ? *members.add_replicas() : *members.add_expected();
      record.set_id(each.id);
      record.set_node(each.node);
      record.set_role(pb::DECODE);
      record.set_state(each.drains      ? pb::Replica::DRAINING
                       : is_ready(each) ? pb::Replica::READY
                                        : pb::Replica::STARTING);
    }
    core_.on_topology(topology{std::move(members)}, now());
    pb::WorkerStatus status;
    *status.mutable_costs() = to_proto(costs);
    status.mutable_costs()->set_has_steps(true);
    status.mutable_costs()->set_has_prompts(true);
    status.mutable_backlog()->set_prompt_tokens(1);
    for (const auto& each : replicas_)
      core_.on_status(each.id, status);
  }

  void count(pb::ModelTraffic& sums, const std::string& model, const load& offered) const {
    pb::TrafficCounts one;
    one.set_requests(1);
    one.set_prompt_tokens(offered.input);
    one.set_output_tokens(offered.output);
    one.set_output_context(offered.output * (offered.input + offered.output / 2));
    one.set_ended(1);
    one.set_ended_tokens(offered.output);
    add_counts(*sums.mutable_counts(), one, offered.rate);
    for (int index = 0; const auto& pool : pools_) {
      if (pool.traffic() != model)
        continue;
      one.Clear();
      if (pool.takes_prompts) {
        one.set_prompts(1);
        one.set_answered_tokens(offered.input);
        one.set_computed_tokens(offered.input);
        one.set_ttft_seconds(0.5);
        one.set_slow_starts(pool.kind != pool_kind::decode ? offered.slow_share : 0);
      }
      if (pool.kind == pool_kind::decode) {
        one.set_streams(1);
        one.set_timed_streams(1);
        one.set_itl_seconds(0.03);
        one.set_slow_streams(offered.slow_share);
      }
      if (index == sums.pools_size()) {
        auto& added = *sums.add_pools();
        added.set_node(pool.node);
        added.add_slow_starts()->set_seconds(5);
      }
      add_counts(*sums.mutable_pools(index++)->mutable_counts(), one, offered.rate);
    }
  }

  std::vector<pool_spec> pools_;
  planner core_;
  std::list<replica> replicas_;
  replica_id last_id_ = 100;
  int second_ = 0;
};

}  // namespace dynamo::test
