#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "graph/supervisor/backoff.hpp"
#include "graph/supervisor/cores.hpp"
#include "graph/supervisor/host_plan.hpp"

namespace dynamo {

/// Decides which replicas of one host to launch, drain and end. After any other call, and at `next_step`, call `step`.
/// News of a replica that has been ended is ignored.
///
/// A graph comes in by a trial, whose replicas stay STARTING until the commit and so get no request. The first trial
/// starts every replica. A later one starts every replica of a new node, which may take the place of a removed one,
/// and one of a changed node, whose others are replaced one at a time after the commit. Of a node's `urls` all are
/// tried, and one that serves is enough.
class reconciler {
public:
  /// systemd signals every process at once. A child's SIGTERM waits this long, in case the server's is on its way.
  static constexpr std::chrono::milliseconds signal_grace{100};

  struct actions {
    std::vector<pb::Launch> launch;
    std::vector<replica_id> end;  ///< Those that have failed too. Publish the new `view` first.
  };

  struct snapshot {
    std::vector<pb::Replica> members;  ///< To be listed under their processes.
    pb::Directory directory;           ///< With no processes.
  };

  reconciler(host_cores cores, std::function<replica_id()> fresh_id);

  /// One at a time. A plan that is refused changes nothing.
  absl::Status begin_trial(host_plan plan);

  /// Empty while the trial runs. One that fails has been undone; one that passes waits for `commit`.
  const std::optional<absl::Status>& trial_outcome() const { return outcome_; }
  void commit();

  /// False if the node does not run here.
  bool scale(const std::string& name, std::uint32_t replicas);

  /// Gives a ready worker to another node, under its id and with all that it holds, and changes both counts. It is
  /// restarted as that node's from then on. A refusal changes nothing.
  absl::Status reassign(const std::string& from, const std::string& to);

  /// Fails a trial that runs. From now on nothing is launched, and SIGTERM to a child is ignored.
  void stop();

  /// The same, but it undoes a trial that has passed too, and drains everything but the gateways.
  void drain_all();

  void on_spawned(replica_id id, int pid);

  /// Of replicas that span hosts, every host lets the lowest partnership go first, so that they agree.
  void on_partnered(replica_id id, replica_id partnership);

  void on_started(const pb::Replica& record);
  void on_ready(replica_id id, time_point now);
  void on_drained(replica_id id);
  void on_terminated(replica_id id, time_point now);
  void on_failed(replica_id id, const absl::Status& cause, time_point now);

  actions step(time_point now);
  time_point next_step() const;

  snapshot view() const;
  std::map<std::string, std::uint32_t> counts() const;
  std::vector<replica_id> on_trial() const;
  bool is_alive(replica_id id) { return find(id).spot != nullptr; }
  bool only_gateways_live() const;

  /// Whether a graph has been committed, and each of its nodes that is to have replicas has one that serves.
  bool serves() const;

  /// The one planner here that may act, or 0. During a reload there are two, and the other has an old or untried graph.
  replica_id planner() const;

  /// Whether a replica here can give that model's weights to another.
  bool has_weights(const std::string& model) const;

private:
  enum class phase : std::uint8_t { vacant, loading, seeking, started, ready };
  enum class standing : std::uint8_t { on_trial, current, outgoing, draining };

  /// A place for one replica, which outlasts its lives.
  struct slot {
    std::shared_ptr<const pb::Launch> recipe;
    standing rank = standing::current;
    cpu_share cpu;  // Of all its ranks here.
    std::vector<int> gpus;
    std::optional<std::size_t> numa_node;  // Its place in the host's layout.
    std::optional<std::uint32_t> ordinal;  // Which of its node's URLs it fronts.
    replica_id partnership = 0;
    backoff restarts;
    phase stage = phase::vacant;
    pb::Replica record;
    // Vacant: of the launch. Loading or seeking: of giving up. Ready: of settling. Draining: of the end.
    time_point due;
    time_point obeys_signal = time_point::max();

    pb::Role role() const { return recipe->node().role(); }
    /// Its server does not answer as it should, and it keeps asking.
    bool is_searching() const { return record.has_search(); }
    bool serves() const { return rank == standing::current && stage == phase::ready; }
  };

  struct node {
    std::shared_ptr<const pb::Launch> recipe;  // Null while it is on trial, and once it is removed.
    std::uint32_t wanted = 0;
    std::uint32_t planned = 0;        // `wanted` follows the graph only when this changes.
    bool in_graph = false;            // In the committed one, or in the first while that is on trial.
    bool changed = false;             // By the last commit.
    std::vector<pb::Edge> old_edges;  // If it is removed, its replicas need them to finish.
    std::list<slot> slots;
    pb::NodeHealth health;
    bool sleeps = false;  // See `sleeping_pool`.
    time_point awake_at = time_point::max();
  };

  struct place {
    node* owner = nullptr;
    slot* spot = nullptr;
  };

  place find(replica_id id);
  bool in_open_trial(const slot& spot) const { return spot.rank == standing::on_trial && !outcome_; }
  void on_search(node& owner, slot& spot, const pb::Error& cause);
  void judge_trial();
  void fail_trial(absl::Status cause);
  void share_trial_cores(bool first);
  cpu_share late_share(const pb::NodeSpec& spec, std::size_t workers) const;
  std::size_t wanted_workers() const;

  void end_life(slot& spot, time_point next_launch = {});
  void retire(slot& spot, time_point now);
  void obey_signal(node& owner, slot& spot, time_point now);
  void fail_slow_loads(time_point now);
  void serve_timers(node& owner, time_point now);
  void resize(node& owner, time_point now);
  bool has_old_readers(const node& owner, const slot& outgoing) const;
  void roll(node& owner, time_point now);
  std::vector<int> count_gpu_users() const;
  void give_out_gpus();
  std::size_t choose_numa_node(const slot& spot) const;
  void fit_to_numa_node(slot& spot) const;
  void give_out_numa_nodes();
  void give_out_urls(node& owner, time_point now);
  void equip(pb::Launch& order, const slot& spot) const;
  void launch(slot& spot, time_point now);
  void add_edges(pb::Directory& directory) const;
  static void note_sleep(node& owner, time_point now);
  void add_sleeping_pools(pb::Directory& directory) const;

  host_cores cores_;
  int gpus_ = 0;
  std::function<replica_id()> fresh_id_;
  std::map<std::string, node> nodes_;
  std::vector<pb::Edge> edges_;
  std::optional<host_plan> trial_;
  std::optional<absl::Status> outcome_;
  bool shares_numa_node_ = false;
  bool is_planned_ = false;
  bool stopping_ = false;
  actions pending_;
};

}  // namespace dynamo
