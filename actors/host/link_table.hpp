#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/types.hpp"
#include "transport/proto/cluster.pb.h"
#include "transport/proto/link.pb.h"

namespace dynamo::host {

using process_id = std::uint64_t;

/// Names one connection between two processes. Random, and never 0.
using link_id = std::uint64_t;

struct endpoint {
  std::string host;
  std::uint16_t port = 0;

  std::string text() const;
};

struct dial_order {
  link_id link = 0;
  process_id process = 0;
  endpoint address;
};

/// Decides whom this process dials and when, and what its replicas see of the graph.
class link_table {
public:
  static constexpr std::chrono::milliseconds first_retry{20};
  static constexpr std::chrono::seconds slowest_retry{1};
  static constexpr std::chrono::seconds roster_timeout{5};
  static constexpr std::chrono::seconds linking_time{2};

  /// What the caller has to do now.
  struct actions {
    std::vector<link_id> cuts;
    std::vector<dial_order> dials;  ///< Each is answered by `greeted` or `broken`.
  };

  struct merged {
    pb::Topology members;                            ///< With no version.
    absl::flat_hash_map<replica_id, link_id> links;  ///< For the members in other processes.
  };

  explicit link_table(const pb::Process& self) : id_{self.id()}, born_us_{self.born_us()} {}

  void set_directory(pb::Directory directory, time_point now);

  /// A replica here is a member while it runs and the directory lists it. One that has stopped running does not come
  /// back.
  void start_local(replica_id id);
  void stop_local(replica_id id);

  /// The members here that the directory no longer lists. They stay, as they last were, until they stop.
  std::vector<replica_id> unlisted_locals() const;

  /// Hellos have been exchanged, with the process that was meant. False if the connection is not to be used. It
  /// replaces any other to that process.
  bool greeted(const pb::Hello& theirs, bool dialled, time_point now);

  void set_roster(link_id link, const pb::Process& roster, time_point now);
  void broken(link_id link, const std::string& cause, time_point now);

  /// The process at the other end has said goodbye.
  void parted(link_id link, time_point now);

  /// This process is ending, so links that break from now on are not worth a line in the log.
  void set_ending() { ending_ = true; }

  /// Whether the roster of this link has that replica.
  bool carries(link_id link, replica_id sender) const;

  actions take_actions(time_point now);

  /// When `take_actions` or `merge` will next have news, if nothing else happens.
  time_point next_deadline(time_point now) const;

  pb::Process roster() const;
  merged merge(time_point now) const;

private:
  /// A peer is gone if it has been refused or has said goodbye.
  enum class phase : std::uint8_t { idle, dialling, opening, linked, gone };

  struct peer {
    phase state = phase::idle;
    bool listed = false;
    bool was_ever_listed = false;
    bool ours_to_dial = false;
    endpoint address;
    std::string name;  // For the log.
    link_id link = 0;
    time_point due;  // Idle: the next dial. Opening: when to give up. Gone: when to forget it, if unlisted.
    time_point linked_at;
    int failures = 0;
    bool missed = false;  // The log has said that there is no link.
    std::map<replica_id, pb::Replica> roster;
  };

  peer* find(link_id link);
  void drop_link(peer& other, const std::string& cause, time_point now);
  void give_up(peer& other, time_point forget_at);
  void admit_locals();
  bool is_member(replica_id id) const;

  process_id id_;
  std::int64_t born_us_;
  pb::Directory directory_;
  std::map<process_id, peer> peers_;
  absl::flat_hash_map<link_id, process_id> owners_;
  std::vector<link_id> cuts_;
  bool ending_ = false;

  absl::flat_hash_set<replica_id> running_;
  absl::flat_hash_map<replica_id, const pb::Replica*> listed_here_;  // Points into the directory.
  std::map<replica_id, pb::Replica> locals_;

  /// Until when each listed replica counts as being linked. The minimum once it has been a member.
  absl::flat_hash_map<replica_id, time_point> awaited_;

  /// Those that a roster has shown DRAINING. Kept while they are listed, since an idle one is gone in a moment.
  absl::flat_hash_set<replica_id> seen_draining_;

  /// Successors of remote replicas that were lost before any listing had them, by when they cease to be expected.
  std::multimap<time_point, pb::Replica> unlisted_successors_;
};

/// The first few of the nodes that have replicas in a process.
std::vector<std::string> node_names(const pb::Process& process);

}  // namespace dynamo::host
