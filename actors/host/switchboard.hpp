#pragma once

#include <absl/container/flat_hash_map.h>

#include <future>
#include <map>
#include <memory>
#include <string>

#include "actors/host/connector.hpp"
#include "actors/host/link_table.hpp"
#include "actors/host/runtime.hpp"
#include "actors/host/shell.hpp"

namespace dynamo::host {

/// The one actor of a process that other processes talk to. It gives the replicas here their topologies and the
/// messages from elsewhere, so each gets both in the order in which they happened. The public methods are thread-safe.
class switchboard {
public:
  switchboard(const pb::Process& self, runtime& actors);

  absl::StatusOr<endpoint> listen(const std::string& host) { return connector_.listen(host); }
  void adopt(std::shared_ptr<shell> replica);
  void update(pb::Directory directory);
  void stop(replica_id id);
  void probe(task answer);

  /// Stops the replicas, takes leave of the peers and ends the actor. Only if it returns true may this be destroyed.
  bool close(time_point deadline);

private:
  struct local_replica {
    std::shared_ptr<shell> context;
    std::shared_ptr<replica_mailbox> actor;
    bool retiring = false;
  };

  struct open_link {
    unique_fd socket;                     // A second descriptor for CAF's, to cut it by.
    std::shared_ptr<remote_board> board;  // Once CAF's handshake is done.
  };

  enum class phase : std::uint8_t { serving, retiring, parting, closed };

  /// Runs `work` on the actor, and then `settle`, once for a burst of changes. Thread-safe.
  void change(task work, time_point::duration delay = {});
  void apply(const task& work);

  void retire(replica_id id);
  void remove(replica_id id);

  void open(connection& made);
  void attach(link_id link, std::shared_ptr<remote_board> board, bool dialled);
  void break_link(link_id link, const std::string& cause);
  void cut(link_id link);
  void receive(const std::string& bytes, std::shared_ptr<remote_board> sender);
  void forward(const pb::Parcel& parcel, envelope message);
  std::string roster_parcel(link_id link) const;

  /// Does what the table asks for, and tells peers and replicas what has changed.
  void settle();
  void send_roster();
  void show_topology(time_point now);
  void proceed_with_closing();
  void finish();

  runtime& actors_;
  std::promise<void> closed_;

  // These belong to the actor.
  link_table table_;
  std::map<replica_id, local_replica> replicas_;
  absl::flat_hash_map<link_id, open_link> links_;
  pb::Process roster_;  // As the peers have it.
  std::string shown_;   // The last topology, serialised without its version.
  std::uint64_t version_ = 0;
  bool unsettled_ = false;
  time_point alarm_ = time_point::max();
  phase phase_ = phase::serving;

  const std::shared_ptr<mailbox> self_;
  connector connector_;
};

}  // namespace dynamo::host
