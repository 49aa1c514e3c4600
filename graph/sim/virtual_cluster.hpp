#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actors/gateway/gateway_node.hpp"
#include "actors/planner/decision.hpp"
#include "actors/planner/fleet.hpp"
#include "engine/sim/sim_engine.hpp"
#include "graph/sim/virtual_network.hpp"
#include "graph/supervisor/reconciler.hpp"

namespace dynamo::sim {

/// By worker node.
using timing_table = std::map<std::string, worker_timing>;

/// Stands in for the supervisor's thread and its processes: it launches and ends what the `reconciler` says.
class virtual_cluster final : public fleet {
public:
  /// All but `on_decision` must outlive it.
  virtual_cluster(const pb::GraphSpec& graph, const timing_table& timings, virtual_clock& clock, std::uint64_t seed,
                  decision_observer on_decision);

  /// Brings up the graph as it is written, in no time.
  absl::Status start();

  /// Runs the clock's next task and all that follows from it at that moment. False if there is none.
  bool advance();

  const std::vector<std::shared_ptr<gateway_node>>& gateways() const { return gateways_; }
  double gpu_seconds() const;

  /// Kills one of the workers that run, or hangs it until its heartbeats are missed. Returns its node, if there is one.
  std::optional<std::string> break_worker(std::uint64_t draw, bool hangs);

  replica_counts counts() override { return wanted_.counts(); }
  absl::Status scale(const std::string& node, std::uint32_t replicas) override;
  absl::Status reassign(const std::string& from, const std::string& to) override;
  bool is_led_from_here() override { return true; }

private:
  struct life {
    int gpus = 0;
    time_point launched;
    std::chrono::milliseconds heartbeat_timeout{};
    bool is_broken = false;
  };

  void on_event(replica_id from, const pb::ToSupervisor& event);
  void reconcile_by(time_point due);
  void reconcile();
  void launch(const pb::Launch& order);
  void finish_loading(const pb::Launch& order);
  absl::StatusOr<any_node> make(const pb::Launch& order, pb::Replica& record);
  void end(replica_id id);
  void publish();

  const pb::GraphSpec& graph_;
  const timing_table& timings_;
  virtual_clock& clock_;
  decision_observer on_decision_;
  std::uint64_t id_state_;
  reconciler wanted_;
  virtual_network network_;
  std::vector<std::shared_ptr<gateway_node>> gateways_;
  std::map<replica_id, life> lives_;
  std::map<std::string, std::shared_ptr<sim_bucket>> buckets_;  // By URL.
  topology members_;
  std::string published_;
  time_point reconcile_due_ = time_point::max();
  double ended_gpu_seconds_ = 0;
  bool is_open_ = false;
};

}  // namespace dynamo::sim
