#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actors/route_map.hpp"
#include "actors/router/policy.hpp"
#include "actors/router/worker_table.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

struct placement {
  replica_id prefill = 0;  ///< 0 if the decode worker computes the prompt itself.
  replica_id decode = 0;
  bool last_resort = false;  ///< The decode worker drains.
  pb::Routing routing;
};

/// Makes the routing decision. The policy picks a worker for each task. If there is then a way with a prefill worker
/// and one without, the predicted cost in seconds decides between them.
class placer {
public:
  using clock = std::function<time_point()>;

  placer(std::unique_ptr<routing_policy> policy, clock now) : policy_{std::move(policy)}, now_{std::move(now)} {}

  worker_table& workers() { return workers_; }

  void on_topology(const topology& members, replica_id router);
  void note_output(const std::string& model, int tokens);

  /// Chooses and books the workers. Errors: kResourceExhausted if those that could serve the job are full, kUnavailable
  /// if there are none, kInvalidArgument if no edges join those that it is pinned to.
  absl::StatusOr<placement> place(const pb::Job& job);

private:
  using group_list = std::vector<const replica_group*>;

  /// What a job means to the workers of one KV format.
  struct outlook {
    const pb::KvFormat* format = nullptr;
    demand wanted;
    std::vector<std::uint32_t> overlaps;
  };

  /// How good the best workers for a task are, apart from their cost. Lower is better.
  struct prospect {
    enum class rank : std::uint8_t { ready, draining, avoided, none };
    rank best = rank::none;
    bool full = false;

    auto operator<=>(const prospect&) const = default;
  };

  struct choice {
    std::optional<candidate> prefill;
    candidate decode;
    double seconds = 0;
  };

  struct service {
    std::vector<worker_route> routes;
    double mean_output = 128;
  };

  const replica_group* group_of(replica_id worker) const;
  /// Also sets `only_prefill_` and `only_decode_`.
  absl::StatusOr<std::vector<worker_route>> routes_for(const pb::Job& job);
  [[gnu::always_inline]] inline prospect prospect_of(const worker_view& worker, task part) const;
  bool is_avoided(replica_id worker) const;
  prospect prospect_of(const worker_route& route) const;
  prospect survey(task part, const group_list& groups) const;
  std::pair<candidate, const replica_group*> choose(task part, const group_list& groups);
  choice choose_disaggregated(const std::vector<worker_route>& routes);
  const outlook& outlook_for(const pb::KvFormat& format);
  void explain(task part, std::span<const candidate> options);
  placement book(const choice& chosen);

  std::unique_ptr<routing_policy> policy_;
  clock now_;
  worker_table workers_;
  route_map map_;
  std::map<std::string, service> services_;
  std::map<const replica_group*, std::vector<worker_slot>> slots_;

  // Of the decision that is being made.
  const pb::Job* job_ = nullptr;
  replica_id only_prefill_ = 0;
  replica_id only_decode_ = 0;
  std::deque<outlook> outlooks_;
  std::vector<candidate> options_;
  pb::Routing routing_;
};

}  // namespace dynamo
