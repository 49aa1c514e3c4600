#pragma once

#include <deque>
#include <list>
#include <map>
#include <random>
#include <set>

#include "actors/gateway/gateway_node.hpp"
#include "support/sequences.hpp"
#include "transport/bulk.hpp"
#include "virtual_tiers.hpp"

namespace dynamo::test {

/// The shipped gateways, routers and workers, with a virtual clock and a seeded order of events. Each pair of replicas
/// has a link that carries messages and news of one another in order. Nothing is ordered between links, and a read's
/// bytes land at any later time.
class virtual_graph {
public:
  static constexpr replica_id gateway_id = 1;
  static constexpr replica_id router_id = 2;
  static constexpr std::chrono::milliseconds lease{1000};

  struct options {
    pb::GatewaySettings gateway;
    pb::RouterSettings router;
    bool conditional = false;  ///< The router leads to the decode workers even if there are prefill workers.
  };

  /// The defaults of a graph file, with this policy.
  static options routed_by(const std::string& policy = "cost");

  explicit virtual_graph(unsigned seed, options chosen = routed_by());
  ~virtual_graph();

  /// An echo worker. Blocks hold 4 tokens, and a step 8 tokens of a prompt.
  static pb::WorkerSettings pool_of(int blocks, int block_size = 4);

  /// A sim worker with such blocks. A step takes 5 ms, and 1 ms for each prompt token and 0.1 ms for each stream.
  static pb::WorkerSettings sim_of(int blocks);

  /// Prefill workers follow the router and lead to every decode worker. Without any, those follow the router. Replicas
  /// may be added before `start` or after. A node is named after its role, but for a second one that follows the
  /// router.
  replica_id add_worker(pb::Role role, const pb::WorkerSettings& settings, const std::string& model = {},
                        const std::string& node = {});
  /// With a `scripted_tower`. It needs no edges, since sequences do not pass through it.
  replica_id add_encoder(const pb::WorkerSettings& settings);
  /// Stages come between the gateways and the routers, and pass everything on.
  replica_id add_stage();
  replica_id add_router();
  replica_id add_gateway();
  void start();

  /// The outcome grows as events run. The output may be one token longer than the prompt.
  const outcome& submit(sequence_id id, const std::vector<token_id>& prompt);
  const outcome& submit(pb::Sequence sequence, replica_id through = gateway_id);
  gateway_node& gateway(replica_id id = gateway_id);
  pb::Load load(replica_id id);
  bool is_idle();
  bool is_dead(replica_id id) const;
  time_point now() const { return now_; }

  void kill(replica_id id);
  void set_frozen(replica_id id, bool frozen);
  /// It leaves once it reports that it has drained.
  void drain(replica_id id);
  /// Moves a worker to the node of the other role.
  void switch_role(replica_id id);
  /// Breaking a link loses the latest of what was on it.
  void set_linked(replica_id a, replica_id b, bool linked);
  /// Whether gateways are told that a replica of this role is on its way.
  void set_expected(pb::Role role, bool expected);
  /// Whether they are told that the decode node is a `sleeping_pool`, and that a planner is on its way.
  void set_sleeping(bool sleeping);

  /// Runs one event that is due, if there is one.
  bool step();
  /// Lets time pass if need be.
  void run_until(const std::function<bool()>& condition);
  void run_for(std::chrono::milliseconds duration);

  std::mt19937 random;
  virtual_tiers tiers;        ///< Of the echo workers.
  bool takes_images = false;  ///< The echo workers that are added take those of virtual_images.hpp.
  std::vector<int> encoded;   ///< The images that a tower has begun.
  bool reads_stall = false;
  std::size_t bytes_read = 0;
  std::map<replica_id, absl::Status> failures;
  /// Sees each status on its way to a router, and may change it.
  std::function<void(pb::WorkerStatus&)> on_status;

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
  struct link {
    bool up = false;
    int epoch = 0;
  };

  replica& add(pb::Role role);
  replica_id join(replica& added);
  link& link_of(replica_id a, replica_id b) { return links_[std::minmax(a, b)]; }
  void set_state(replica_id id, pb::Replica::State state);
  void send_record(replica_id to, replica_id from);
  void refresh(replica& self) const;
  void refresh_all();
  bool can_run(replica_id id) const;
  void fire_timer();

  options options_;
  std::map<replica_id, std::unique_ptr<replica>> replicas_;
  std::map<std::pair<replica_id, replica_id>, link> links_;
  std::vector<pb::Edge> edges_;  // Empty until `start`.
  std::set<pb::Role> expected_;
  bool sleeping_ = false;
  bool linking_ = true;
  time_point now_;
  sequence_id last_id_ = 1000000;
  /// By receiver, then sender. A replica's own tasks come from itself.
  std::map<std::pair<replica_id, replica_id>, std::deque<std::function<void()>>> queues_;
  std::multimap<time_point, std::function<void()>> timers_;
  std::list<pending_read> reads_;
  std::map<sequence_id, outcome> outcomes_;
};

}  // namespace dynamo::test
