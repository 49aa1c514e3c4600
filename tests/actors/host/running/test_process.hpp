#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "actors/host/actor_host.hpp"
#include "support/environment.hpp"
#include "support/loopback.hpp"

namespace dynamo::test {

/// Writes down what it sees of each other replica: "+" when it joins, "-" when it leaves, and each run of consecutive
/// numbers that it sends as "[first..last]". It outlives its node.
class witness {
public:
  std::string story(replica_id of) const;
  bool comes_to(replica_id of, const std::string& wanted) const;
  topology members() const;
  std::vector<pb::ToSupervisor> events() const;

  /// Runs `work` on the actor.
  void run(std::function<void(node_context&)> work) const;
  void send(replica_id to, std::uint64_t first, std::uint64_t last) const;

  /// Set these before the replica is listed.
  std::function<void(node_context&)> on_topology;
  std::function<void()> on_destroy;

  std::atomic<bool> destroyed = false;

private:
  friend class test_process;
  class logic;

  struct entry {
    char sign = 0;  // Or else it is a run.
    std::uint64_t first = 0;
    std::uint64_t last = 0;
  };

  mutable std::mutex mutex_;
  std::shared_ptr<node_context> context_;
  topology members_;
  std::map<replica_id, std::vector<entry>> stories_;
  std::vector<pb::ToSupervisor> events_;
};

void send_number(node_context& context, replica_id to, std::uint64_t number);

/// A listening host, with the entry that a supervisor would keep for it.
class test_process {
public:
  explicit test_process(const pb::Network& network = {});

  /// Starts a decode replica and adds it to `entry`.
  std::shared_ptr<witness> start(replica_id id);

  /// Gives it a directory of itself and `others`.
  void list(const std::vector<pb::Process>& others = {}) const;

  /// Returns once all that it was told before has been done.
  void settle() const;

  std::unique_ptr<actor_host> host;
  pb::Process entry;
};

pb::Process at_port(pb::Process process, std::uint16_t port);

}  // namespace dynamo::test
