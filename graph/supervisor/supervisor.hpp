#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "graph/discovery/discovery.hpp"
#include "graph/discovery/network.hpp"
#include "graph/kube/workload_counts.hpp"
#include "graph/supervisor/cluster_view.hpp"
#include "graph/supervisor/missing_pods.hpp"
#include "graph/supervisor/reconciler.hpp"
#include "graph/supervisor/replica_runner.hpp"

namespace dynamo {

/// Keeps one host's replicas running, and tells their processes whom to link to. Its thread carries news to the
/// `reconciler`, and that one's decisions to the `replica_runner` and to discovery. Thread-safe.
class supervisor {
public:
  using gateway_factory = std::function<any_node(const std::string& node, std::shared_ptr<node_context>)>;

  /// It runs nothing until a graph is tried. In a cluster, `network` has this process's link timeout.
  /// `on_readiness` is told whether each of this host's nodes serves, and must not block.
  static absl::StatusOr<std::unique_ptr<supervisor>> create(const cluster_options& cluster, const pb::Network& network,
                                                            gateway_factory make_gateway,
                                                            std::function<void(bool)> on_readiness);

  explicit supervisor(std::string address);
  supervisor(const supervisor&) = delete;
  supervisor& operator=(const supervisor&) = delete;
  ~supervisor();

  /// One graph at a time goes through these three; see `reconciler`. A trial that passes gives its replicas.
  absl::Status begin_trial(host_plan plan);
  absl::StatusOr<std::vector<replica_id>> await_trial();
  void commit();

  bool is_alive(replica_id id);

  /// On every host that runs the node, or through Kubernetes if that owns the count.
  absl::Status scale(const std::string& node, std::uint32_t replicas);

  /// How many replicas each node is to have, over all hosts.
  std::map<std::string, std::uint32_t> counts();

  /// Fails a trial, and launches nothing more. The replicas go on serving.
  void begin_stop();

  /// In a cluster, first lets the replicas hand their work to other hosts. Then ends them, and leaves.
  void finish_stop();

private:
  class planner_fleet;

  any_node make_planner(const pb::Launch& launch, std::shared_ptr<node_context> context);
  void give_order(const std::string& node, std::uint32_t replicas, const cluster_view::shares& by_host = {});
  replica_counts all_counts() const;
  void add_labels(std::vector<pb::Replica>& members) const;
  void run();
  void handle(const replica_event& event, time_point now);
  void reconcile(std::unique_lock<std::mutex>& lock, time_point now);
  void on_hosts(std::vector<pb::Host> others);
  void log_mismatches();
  void mark_changed();

  const std::string address_;
  host_labels labels_;
  std::optional<kube::pod> pod_;
  std::function<void(bool)> on_readiness_;
  pb::Process self_;  // Its id and its age. These four are set before any thread starts.

  std::mutex mutex_;
  std::condition_variable wake_;     // For the thread.
  std::condition_variable stepped_;  // For those who wait on it.
  std::vector<replica_event> events_;
  reconciler wanted_;
  cluster_view cluster_;
  host_plan tried_;
  host_plan graph_;                                   // The committed one.
  std::unique_ptr<kube::workload_counts> workloads_;  // Only beside a gateway or a planner, on Kubernetes.
  missing_pods missing_;
  bool changed_ = false;
  bool ordered_ = false;  // An order has yet to be announced.
  bool in_cluster_ = false;
  bool knows_hosts_ = false;
  bool finished_ = false;

  // The rest belongs to the thread, but a planner asks `discovery_` whether it may act, until `finished_`.
  std::optional<replica_runner> runner_;
  std::unique_ptr<discovery> discovery_;
  std::string published_;
  std::string announced_;
  std::map<std::string, std::uint32_t> announced_counts_;
  time_point quiet_until_;
  std::thread thread_;
};

}  // namespace dynamo
