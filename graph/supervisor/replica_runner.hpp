#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "actors/host/actor_host.hpp"
#include "actors/host/lifeline.hpp"
#include "graph/discovery/network.hpp"
#include "graph/supervisor/process_group.hpp"
#include "graph/supervisor/rank_meeting.hpp"

namespace dynamo {

struct replica_event {
  replica_id from = 0;
  pb::ToSupervisor message;
  bool last = false;           ///< Its process has exited, or the thread that built it is done.
  int member = 0;              ///< Which of its processes here.
  replica_id partnership = 0;  ///< Set when it has found partners on other hosts. They get the same.
};

/// Runs one host's replicas as threads and child processes. Only the destructor waits for any of them, and not for
/// long. All calls come from one thread, with which the children die.
class replica_runner {
public:
  using event_sink = std::function<void(replica_event)>;
  /// Makes a gateway or a planner, which work with objects of the main process.
  using resident_factory = std::function<any_node(const pb::Launch&, std::shared_ptr<node_context>)>;

  /// `events` is called on any thread. Hand each event to `observe`.
  replica_runner(std::unique_ptr<actor_host> host, pb::Network network, host_labels labels,
                 resident_factory make_resident, event_sink events);
  replica_runner(const replica_runner&) = delete;
  replica_runner& operator=(const replica_runner&) = delete;
  ~replica_runner();

  /// Returns the pid that the replica runs in, or 0 if it waits for other hosts.
  absl::StatusOr<int> launch(pb::Launch order, time_point now);
  void end(replica_id id, time_point now);

  void observe(const replica_event& event);

  /// Goes on with the replicas that span hosts, and returns what has come of them.
  std::vector<replica_event> meet(std::span<const pb::Host> others, time_point now);
  std::vector<pb::RankShare> shares() const { return meeting_.shares(); }

  /// Pings the children that are due. Returns a failure for each that is frozen.
  std::vector<replica_event> check_pulses(time_point now);
  time_point next_check() const;

  /// Puts `members` under the processes that they run in.
  void list(std::vector<pb::Replica> members, pb::Directory& directory);

  /// To this process and the children that have been listed.
  void publish(const pb::Directory& directory);

private:
  struct child {
    process_group processes;
    pb::Process entry;
    bool listed = false;
    bool drained = false;
  };

  struct loader {
    std::jthread thread;
    std::future<void> done;
    bool ended = false;
  };

  void start_loader(pb::Launch order);
  absl::StatusOr<int> start_processes(const pb::Launch& order, time_point now);
  std::optional<replica_event> act_on(const rank_meeting::news& news, time_point now);

  std::unique_ptr<actor_host> host_;
  pb::Network network_;
  host_labels labels_;
  resident_factory make_resident_;
  event_sink events_;
  std::map<replica_id, child> children_;
  std::map<replica_id, loader> loaders_;
  rank_meeting meeting_;
  std::map<replica_id, pb::Launch> spanning_;
  std::shared_ptr<host::lifeline> line_ = std::make_shared<host::lifeline>();  // Loaders may outlive this.
};

}  // namespace dynamo
