#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "actors/planner/demand.hpp"
#include "actors/planner/forecast.hpp"
#include "actors/planner/sizing_policy.hpp"
#include "engine/timing/slo.hpp"

namespace dynamo {
namespace {

constexpr double mix_memory_seconds = 45;
constexpr double mix_memory_requests = 20;
constexpr double shortest_catch_up = 10;  // Seconds.

constexpr double tolerated_misses = 0.03;
constexpr double correction_gain = 0.006;  // For each second in which every request misses.
constexpr double least_correction = 0.6;
constexpr double most_correction = 4;
constexpr double nearly_full = 0.85;
constexpr double overloaded = 1.15;
constexpr int recovery_seconds = 30;

/// An encode or prefill pool that has been less busy than this for some seconds is not what requests wait for.
constexpr double busy_enough_to_blame = 0.85;
constexpr double busy_memory_seconds = 3;
constexpr int blame_seconds = 10;

double ratio(double part, double whole, double otherwise = 0) {
  return whole > 1e-6 ? std::max(part, 0.0) / whole : otherwise;
}

/// Requests, or for encoding and prefill their tokens, in a second.
struct arrivals {
  double requests = 0;
  double tokens = 0;
};

/// Forecasts what arrives, learns what share of it falls to the pool and what it is like, and corrects the model of
/// demand.hpp until few requests miss the SLO.
class slo_policy final : public sizing_policy {
public:
  explicit slo_policy(double interval) : interval_{interval} {}

  void observe(const model_rates& traffic, const pool_watch& pool, const pb::Slo& slo) override {
    slo_ = slo;
    requests_.add(traffic.counts.requests());
    tokens_.add(traffic.counts.prompt_tokens());
    busy_ += (pool.share_with_prompts() - busy_) / busy_memory_seconds;
    const bool may_be_cause = pool.spec().kind == pool_kind::decode || busy_ >= busy_enough_to_blame;
    to_blame_ = may_be_cause ? blame_seconds : std::max(to_blame_ - 1, 0);
    waiting_ = to_blame_ > 0 ? arrivals{traffic.waiting, traffic.waiting_tokens} : arrivals{};

    // The mix fades as requests come, so a quiet night leaves it as it was.
    const double fading = std::min(1 / mix_memory_seconds, traffic.counts.requests() / mix_memory_requests);
    for (auto* counts : {&model_, &own_})
      add_counts(*counts, *counts, -fading);
    add_counts(model_, traffic.counts);
    for (const auto& [node, each] : traffic.pools) {
      add_counts(model_, each.counts);
      if (node == pool.spec().node) {
        add_counts(own_, each.counts);
        if (pool.costs() && pool.ready() > 0)
          correct(each, pool, replica_of(pool, *pool.costs()));
      }
    }
  }

  std::optional<pool_need> need(const pool_watch& pool) override {
    if (!pool.costs())
      return requests_.level() > 0 ? std::nullopt : std::optional{pool_need{.numbers = "no requests"}};
    const auto replica = replica_of(pool, *pool.costs());
    const double ahead = pool.start_seconds() + interval_;
    arrivals coming{requests_.peak_within(ahead), tokens_.peak_within(ahead)};
    // What waits for longer than it may is to be worked off in the time that a start takes.
    const double patience = std::min(replica.queue_limit, shortest_catch_up);
    const double catch_up = std::max(ahead, shortest_catch_up);
    const double late = std::max(1 - ratio(requests_.level() * patience, waiting_.requests, 1), 0.0);
    coming.requests += late * waiting_.requests / catch_up;
    coming.tokens += late * waiting_.tokens / catch_up;

    const double replicas = std::max(replicas_at(coming, pool, replica), replicas_holding(pool.on_hand(), replica));
    return pool_need{replicas,
                     fmt::format("{:.3g} requests/s of {:.0f} tokens in and {:.0f} out, {:.3g}/s expected within "
                                 "{:.0f}s, {:.0f} waiting, correction {:.2f}",
                                 requests_.level(), ratio(tokens_.level(), requests_.level()), output_tokens(),
                                 requests_.peak_within(ahead), ahead, waiting_.requests, correction_),
                     std::max(replicas - replicas_at(present(), pool, replica), 0.0)};
  }

private:
  /// Both are too low while the load rises, since short outputs end first.
  double output_tokens() const {
    return std::max(ratio(model_.ended_tokens(), model_.ended()), ratio(model_.output_tokens(), model_.requests()));
  }

  double stream_tokens() const { return ratio(model_.output_context(), model_.output_tokens()); }

  static double unloaded_seconds(const step_costs& costs, double tokens) {
    step_work prompt;
    prompt.add_prompt(0, tokens);
    return costs.of(prompt);
  }

  replica_model replica_of(const pool_watch& pool, const step_costs& costs) const {
    const double own_time =
        pool.spec().takes_prompts ? unloaded_seconds(costs, ratio(tokens_.level(), requests_.level())) : 0;
    const double limit = ttft_limit(slo_, own_time);
    return {.costs = costs,
            .max_streams = pool.room_for(stream_tokens()),
            .chunk_tokens = pool.spec().chunk_tokens,
            .itl_limit = itl_limit(slo_),
            .queue_limit = std::max(limit - own_time, own_time / 2)};
  }

  step_work work_of(arrivals rate, const pool_spec& pool) const {
    step_work work;
    work.prompt_tokens =
        rate.tokens * ratio(own_.computed_tokens(), model_.answered_tokens(), pool.takes_prompts ? 1 : 0);
    work.prompt_context = work.prompt_tokens * ratio(own_.computed_context(), own_.computed_tokens());
    if (pool.kind == pool_kind::decode) {
      work.streams = rate.requests * ratio(own_.streams(), model_.streams(), 1) * output_tokens();
      work.stream_context = work.streams * stream_tokens();
    }
    return work;
  }

  pool_demand demand_of(arrivals rate, const pool_spec& pool, const replica_model& replica) const {
    const double itl = ratio(own_.itl_seconds(), own_.timed_streams(), replica.costs.step);
    return {.mean = work_of(rate, pool),
            .deviation = work_of({std::sqrt(requests_.variance()), std::sqrt(tokens_.variance())}, pool),
            .stream_seconds = output_tokens() * (std::isfinite(replica.itl_limit) ? replica.itl_limit : itl)};
  }

  arrivals present() const { return {requests_.level(), tokens_.level()}; }

  double replicas_at(arrivals rate, const pool_watch& pool, const replica_model& replica) const {
    return correction_ * replicas_for(demand_of(rate, pool.spec(), replica), replica);
  }

  /// Those that more replicas would have spared.
  double misses_in(const pool_rates& seen, const replica_model& replica) const {
    const auto late = std::ranges::count_if(seen.slow_starts, [&](const pb::SlowStart& start) {
      const double unloaded = unloaded_seconds(replica.costs, start.prompt_tokens());
      const double limit = ttft_limit(slo_, unloaded);
      return start.seconds() > limit && unloaded < limit;
    });
    const bool itl_is_in_reach = attainable_itl(replica, stream_tokens()) <= replica.itl_limit;
    return seen.counts.slow_starts() * ratio(static_cast<double>(late), static_cast<double>(seen.slow_starts.size())) +
           (itl_is_in_reach ? seen.counts.slow_streams() : 0);
  }

  /// Misses say nothing of the model while the pool is known to be too small, nor does their absence while it is
  /// too large.
  void correct(const pool_rates& seen, const pool_watch& pool, const replica_model& replica) {
    const double fullness = replicas_at(present(), pool, replica) / pool.ready();
    recovering_ = fullness > overloaded ? recovery_seconds : std::max(recovering_ - 1, 0);
    const double judged = std::max(seen.counts.prompts(), seen.counts.timed_streams());
    const double excess = misses_in(seen, replica) - tolerated_misses * judged;
    if (excess > 0 ? recovering_ > 0 || to_blame_ == 0 : fullness < nearly_full && correction_ <= 1)
      return;
    correction_ = std::clamp(correction_ * std::exp(correction_gain * excess / std::max(requests_.level(), 1.0)),
                             least_correction, most_correction);
  }

  double interval_;
  pb::Slo slo_;
  forecast requests_;
  forecast tokens_;
  arrivals waiting_;
  pb::TrafficCounts model_;  // These two fade. The first includes all of the model's pools.
  pb::TrafficCounts own_;
  double correction_ = 1;
  double busy_ = 0;
  int recovering_ = 0;  // These two are seconds left.
  int to_blame_ = 0;
};

}  // namespace

std::unique_ptr<sizing_policy> make_slo_policy(double interval) {
  return std::make_unique<slo_policy>(interval);
}

}  // namespace dynamo
