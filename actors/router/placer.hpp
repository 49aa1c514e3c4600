#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actors/router/lenders.hpp"
#include "actors/router/policy.hpp"
#include "actors/router/route_filter.hpp"
#include "actors/router/worker_table.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

struct placement {
  replica_id prefill = 0;  ///< 0 if the decode worker computes the prompt itself.
  replica_id decode = 0;
  bool last_resort = false;  ///< The decode worker drains.
  replica_id peer = 0;       ///< Holds more of the prompt than the worker that computes it, or 0.
  std::uint32_t peer_blocks = 0;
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
  /// An idle job is not booked. `number` and `passes` are those of `precedence`.
  absl::StatusOr<placement> place(const pb::Job& job, std::uint64_t number = 0, std::uint64_t passes = 0);

private:
  using group_list = std::vector<const replica_group*>;

  /// What a job means to the workers of one KV format.
  struct outlook {
    const pb::KvFormat* format = nullptr;
    demand wanted;
    std::vector<holding> holdings;
    lender peer;
  };

  /// How good the best workers for a task are, apart from their cost. Lower is better.
  struct prospect {
    enum class rank : std::uint8_t { ready, draining, avoided, none };
    rank best = rank::none;
    bool full = false;

    auto operator<=>(const prospect&) const = default;
  };

  /// Gives each worker its prospect for one task. A copy is kept in registers while a thousand pass.
  struct screen {
    replica_id only = 0;  ///< 0 if any will do.
    replica_id source = 0;
    std::span<const replica_id> shunned;

    [[gnu::always_inline]] inline prospect operator()(const worker_view& worker) const;
  };

  struct choice {
    std::optional<candidate> prefill;
    candidate decode;
    double seconds = 0;
  };

  absl::StatusOr<choice> decide();
  screen screen_for(worker_task part) const;
  prospect prospect_of(const worker_route& route) const;
  prospect survey(worker_task part, const group_list& groups) const;
  /// Puts those of the group whose prospect is `best` and that have room in `options`, and returns how many there are.
  std::size_t gather(worker_task part, const replica_group& group, prospect best, std::span<candidate> options,
                     std::vector<candidate>* full);
  /// Nothing if none has the blocks for the job.
  std::optional<std::pair<candidate, const replica_group*>> choose(worker_task part, const group_list& groups);
  /// Follows the choice of a prefill worker, and may overrule it.
  candidate prefer_near(const candidate& chosen, const candidate& decode);
  std::optional<choice> choose_disaggregated(prospect best);
  const outlook& outlook_for(const pb::Replica& worker);
  double expected_output() const;
  void explain(worker_task part, std::span<const candidate> options, bool full);
  bool suits_idle_job(const choice& chosen) const;
  void book(worker_task part, const candidate& chosen);
  placement conclude(const choice& chosen);

  std::unique_ptr<routing_policy> policy_;
  clock now_;
  worker_table workers_;
  route_filter filter_;
  lenders lenders_;
  std::map<std::string, double> mean_outputs_;  // By model.
  std::map<const replica_group*, std::vector<worker_slot>> slots_;

  // Of the decision that is being made.
  const pb::Job* job_ = nullptr;
  precedence standing_;
  std::span<const worker_view> views_;
  std::vector<worker_view> own_views_;
  open_routes open_;
  std::deque<outlook> outlooks_;
  std::vector<holding> spare_holdings_;
  std::vector<candidate> options_;
  std::size_t option_count_ = 0;
  pb::Routing routing_;
};

}  // namespace dynamo
