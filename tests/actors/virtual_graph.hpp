#pragma once

#include <deque>
#include <list>
#include <map>
#include <random>

#include "actors/gateway/gateway_node.hpp"
#include "actors/worker/worker.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {

/// The shipped gateway, router and workers on the echo engine, with a virtual clock and a seeded order of events.
/// Messages keep their order only between one pair of replicas, and a read's bytes land at any later time.
class virtual_graph {
public:
  static constexpr replica_id gateway_id = 1;
  static constexpr replica_id router_id = 2;
  static constexpr std::chrono::milliseconds lease{1000};

  explicit virtual_graph(unsigned seed, std::size_t max_sequences = 1000);
  ~virtual_graph();

  /// Blocks hold 4 tokens, and a step 8 tokens of a prompt.
  static pb::WorkerSettings pool_of(int blocks, int block_size = 4);

  /// Prefill workers follow the router and lead to every decode worker. Without any, those follow the router.
  replica_id add_worker(pb::Role role, const pb::WorkerSettings& settings);
  void start();

  /// The outcome grows as events run.
  const outcome& submit(sequence_id id, const std::vector<token_id>& prompt);
  gateway_node& gateway() { return *gateway_; }
  pb::Load load(replica_id id) const;
  bool is_idle() const;

  void kill(replica_id id);
  void set_frozen(replica_id id, bool frozen);

  /// Runs one event that is due, if there is one.
  bool step();
  void run_until(const std::function<bool()>& condition);
  void run_for(std::chrono::milliseconds duration);

  std::mt19937 random;
  bool reads_stall = false;
  std::size_t bytes_read = 0;
  std::map<replica_id, absl::Status> failures;

  struct replica;
  class context;
  class transport;
  struct pending_read {
    replica_id reader = 0;
    replica_id source = 0;
    std::vector<bulk_copy> copies;
    bulk_transport::completion done;
  };

private:
  replica& add(replica_id id, pb::Role role);
  void publish();
  bool can_run(replica_id id) const;

  std::map<replica_id, std::unique_ptr<replica>> replicas_;
  std::shared_ptr<gateway_node> gateway_;
  pb::Topology members_;
  time_point now_;
  sequence_id last_id_ = 1000000;
  /// By receiver, then sender. A replica's own tasks come from itself, and topologies from 0.
  std::map<std::pair<replica_id, replica_id>, std::deque<std::pair<std::uint64_t, std::function<void()>>>> queues_;
  std::multimap<time_point, std::function<void()>> timers_;
  std::list<pending_read> reads_;
  std::map<sequence_id, outcome> outcomes_;
};

}  // namespace dynamo::test
