#include "actors/planner/planner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/log.hpp"

namespace dynamo {
namespace {

using std::chrono::milliseconds;

constexpr std::chrono::seconds refusal_life{60};

/// What the survivors of a shrinking must be able to take. A larger pool's need swings by more replicas.
double with_margin(double need) {
  constexpr double least_margin = 0.1;
  constexpr double margin_share = 0.08;
  return need + std::max(least_margin, margin_share * need);
}

std::uint32_t whole(double replicas) {
  constexpr double most = 1e5;
  return static_cast<std::uint32_t>(std::ceil(std::min(replicas, most)));
}

/// While every encoder is busy, more workers would do nothing for the requests with images that wait or come late.
void excuse_workers(model_rates& all, const model_rates& with_images) {
  if (with_images.waiting == 0)
    return;
  const double others = std::max(all.waiting - with_images.waiting, 0.0);
  all.waiting_tokens *= others / std::max(all.waiting, 1.0);
  all.waiting = others;
  double late = 0;
  for (const auto& [node, pool] : with_images.pools)
    late += pool.counts.slow_starts();
  for (auto& [node, pool] : all.pools)
    pool.counts.set_slow_starts(std::max(pool.counts.slow_starts() - late, 0.0));
}

}  // namespace

planner::planner(const std::vector<pool_spec>& pools, pb::PlannerSettings settings, fleet& replicas,
                 decision_observer on_decision)
    : settings_{std::move(settings)},
      is_dynamo_{settings_.policy() == "dynamo"},
      fleet_{replicas},
      on_decision_{std::move(on_decision)} {
  const double interval = to_seconds(milliseconds{settings_.interval_ms()});
  for (const auto& spec : pools)
    pools_.push_back(
        {.watch = pool_watch{spec}, .policy = is_dynamo_ ? make_dynamo_policy() : make_slo_policy(interval)});
}

void planner::on_topology(const topology& members, time_point now) {
  std::set<replica_id> gateways;
  for (const auto* gateway : members.with_role(pb::GATEWAY))
    gateways.insert(gateway->id());
  ledger_.set_gateways(gateways, std::ranges::count(members.proto().expected(), pb::GATEWAY, &pb::Replica::role) > 0);
  for (auto& each : pools_)
    each.watch.on_topology(members, now);
}

void planner::on_status(replica_id worker, const pb::WorkerStatus& status) {
  for (auto& each : pools_)
    each.watch.on_status(worker, status);
}

void planner::on_traffic(replica_id gateway, pb::Traffic report, time_point now) {
  bool wakes = false;
  for (const auto& model : report.models()) {
    for (auto& each : pools_) {
      if (model.in_flight() == 0 || model.model() != each.watch.spec().traffic())
        continue;
      each.has_requests = true;
      each.idle_since.reset();
      wakes = wakes || (each.watch.ready() + each.watch.starting() == 0 && model.waiting() > 0);
    }
  }
  ledger_.add(gateway, std::move(report), now);
  if (wakes)
    decide(now);
}

void planner::observe(time_point now) {
  auto sample = ledger_.sample(now);
  hears_any_ = sample.has_value();
  hears_all_ = sample && sample->is_complete;
  if (!std::exchange(has_warned_, !hears_all_) && !hears_all_)
    log_event(spdlog::level::warn, "a gateway's traffic is unknown, so the planner shrinks no pool", {});
  for (const auto& each : pools_)
    if (const auto& spec = each.watch.spec();
        sample && spec.kind == pool_kind::encode && each.watch.share_with_prompts() >= 1)
      excuse_workers(sample->models[spec.model], sample->models[spec.traffic()]);
  for (auto& each : pools_) {
    each.watch.settle();
    if (sample) {
      const auto& traffic = sample->models[each.watch.spec().traffic()];
      each.policy->observe(traffic, each.watch, sample->slo);
      each.has_requests = traffic.in_flight > 0 || traffic.counts.requests() > 0;
    }
    if (!hears_all_)
      each.known_since.reset();
    if (!hears_all_ || each.has_requests)
      each.idle_since.reset();
    else if (!each.idle_since)
      each.idle_since = now;
  }
}

void planner::decide(time_point now) {
  if (!is_acting_)
    return;
  read_counts();
  for (auto& each : pools_)
    update_need(each, now);
  if (!fleet_.is_led_from_here())
    return;
  const std::uint64_t budget =
      settings_.gpu_budget() > 0 ? settings_.gpu_budget() : std::numeric_limits<std::uint64_t>::max();
  // A switch that is refused is not tried again for a while, so this ends.
  for (bool is_done = false; !is_done;) {
    std::vector<pool_claim> claims;
    claims.reserve(pools_.size());
    for (const auto& each : pools_)
      claims.push_back(claim_of(each, now));
    const auto plan = allocate(claims, budget, [&](role_switch move) { return can_switch(move, now); });
    is_done =
        std::ranges::all_of(plan.switches, [&](role_switch move) { return switch_role(move, claims[move.to], now); });
    for (std::size_t index = 0; is_done && index < pools_.size(); ++index)
      resize(pools_[index], plan.replicas[index], claims[index], now);
  }
}

void planner::read_counts() {
  auto counts = fleet_.counts();
  for (auto& each : pools_) {
    const auto count = counts[each.watch.spec().node];
    if (std::exchange(each.replicas, count) == count)
      continue;
    // Somebody else has changed it, and may know of load that is yet to come.
    if (count > each.planned) {
      each.known_since.reset();
      each.idle_since.reset();
    }
    each.planned = count;
  }
}

void planner::update_need(pool& each, time_point now) const {
  each.need = hears_any_ ? each.policy->need(each.watch) : std::nullopt;
  if (!each.need || !std::isfinite(each.need->replicas)) {
    each.need.reset();
    return;
  }
  if (hears_all_ && !each.known_since)
    each.known_since = now;
  each.needs.emplace_back(now, each.need->replicas - each.need->surge);
  while (now - each.needs.front().first > milliseconds{settings_.scale_down_delay_ms()})
    each.needs.pop_front();
}

bool planner::is_asleep(const pool& each, time_point now) const {
  if (each.planned == 0)
    return !each.has_requests;
  return each.idle_since && now - *each.idle_since >= milliseconds{settings_.idle_delay_ms()};
}

pool_claim planner::claim_of(const pool& each, time_point now) const {
  const auto& spec = each.watch.spec();
  const auto& seen = each.watch;
  const auto count = each.planned;
  pool_claim claim{.gpus = spec.gpus, .replicas = count, .ready = count, .least = spec.min_replicas};
  if (!settings_.advise_only()) {
    claim.ready = std::min(seen.ready(), count);
    // The topology may not show yet that those beyond the count drain.
    claim.leaving = seen.draining() + std::max(seen.ready() + seen.starting(), count) - count;
  }
  if (is_asleep(each, now)) {
    claim.wanted = claim.spares = claim.kept = spec.min_replicas;
    return claim;
  }
  const auto bounded = [&](double replicas) {
    return std::min(std::max({whole(replicas), spec.min_replicas, 1U}), spec.max_replicas);
  };
  claim.need = each.need ? each.need->replicas : count;
  claim.wanted = bounded(claim.need);
  claim.spares = claim.kept = bounded(std::max<double>(claim.need, count));
  if (!each.need || !each.known_since) {
    // Traffic that nobody reports may need the replicas, but a request that waits for a pool at zero surely needs one.
    const bool one_wakes =
        std::ranges::any_of(pools_, [](const pool& other) { return other.planned == 0 && other.has_requests; });
    claim.least = std::max(claim.least, hears_all_ ? 0 : std::min(count, one_wakes ? 1 : spec.max_replicas));
  } else if (is_dynamo_) {
    claim.spares = claim.kept = claim.wanted;
  } else {
    claim.spares = bounded(with_margin(claim.need));
    if (now - *each.known_since >= milliseconds{settings_.scale_down_delay_ms()}) {
      const double highest = std::ranges::max(each.needs, {}, [](auto& entry) { return entry.second; }).second;
      claim.kept = std::max(claim.spares, bounded(with_margin(highest)));
    }
  }
  return claim;
}

bool planner::can_switch(role_switch move, time_point now) const {
  const auto& from = pools_[move.from].watch.spec();
  const auto& to = pools_[move.to].watch.spec();
  const auto refused = refused_switches_.find({move.from, move.to});
  return !is_dynamo_ && !settings_.advise_only() && from.model == to.model && from.kind != to.kind &&
         from.kind != pool_kind::encode && to.kind != pool_kind::encode &&
         (refused == refused_switches_.end() || now - refused->second >= refusal_life);
}

bool planner::switch_role(role_switch move, const pool_claim& claim, time_point now) {
  auto& giver = pools_[move.from];
  auto& taker = pools_[move.to];
  const auto& from = giver.watch.spec().node;
  const auto& to = taker.watch.spec().node;
  if (const auto status = fleet_.reassign(from, to); !status.ok()) {
    log_event(spdlog::level::debug, "the planner cannot switch a worker",
              {{"from", from}, {"node", to}, {"cause", message_of(status)}});
    refused_switches_[{move.from, move.to}] = now;
    return false;
  }
  const planner_decision decision{.node = to,
                                  .before = taker.planned,
                                  .after = taker.planned + 1,
                                  .switched_from = from,
                                  .reason = reason_for(taker, taker.planned + 1, claim, now)};
  giver.replicas = --giver.planned;
  taker.replicas = ++taker.planned;
  announce(taker, decision);
  return true;
}

void planner::resize(pool& each, std::uint32_t replicas, const pool_claim& claim, time_point now) {
  if (replicas == each.planned)
    return;
  const planner_decision decision{.node = each.watch.spec().node,
                                  .before = each.replicas.value_or(0),
                                  .after = replicas,
                                  .reason = reason_for(each, replicas, claim, now),
                                  .is_advice = settings_.advise_only()};
  if (!decision.is_advice) {
    const auto status = fleet_.scale(decision.node, replicas);
    const auto cause = status.ok() ? std::string{} : message_of(status);
    if (std::exchange(each.last_refusal, cause) != cause && !status.ok())
      log_event(spdlog::level::warn, "the planner cannot scale a node",
                {{"node", decision.node}, {"replicas", replicas}, {"cause", cause}});
    if (!status.ok())
      return;
    each.replicas = replicas;
  }
  each.planned = replicas;
  announce(each, decision);
}

std::string planner::reason_for(const pool& each, std::uint32_t replicas, const pool_claim& claim,
                                time_point now) const {
  const auto& spec = each.watch.spec();
  if (each.planned < spec.min_replicas && replicas <= spec.min_replicas)
    return "it is below its min_replicas";
  if (each.planned > spec.max_replicas && replicas == spec.max_replicas)
    return "it is above its max_replicas";
  if (each.planned == 0)
    return "a request waits for it";
  if (is_asleep(each, now))
    return fmt::format("it has had no request for {}ms (the planner's idle_delay)", settings_.idle_delay_ms());
  auto need = each.need ? fmt::format("it needs {:.2f} replicas: {}", each.need->replicas, each.need->numbers)
                        : "its need is unknown";
  if (replicas < std::min(each.planned, claim.kept))
    return "the gpu_budget is short, and " + need;
  return need;
}

std::string planner_decision::news() const {
  return before == after
             ? fmt::format("advises keeping {} at {}", node, after)
             : fmt::format("{} {} from {} to {}", is_advice ? "advises scaling" : "scales", node, before, after);
}

void planner::announce(const pool& each, const planner_decision& decision) const {
  std::vector<log_field> fields{{"node", decision.node},
                                {"before", decision.before},
                                {"after", decision.after},
                                {"ready", each.watch.ready()},
                                {"reason", decision.reason}};
  if (!decision.switched_from.empty())
    fields.emplace_back("switched_from", decision.switched_from);
  log_event(spdlog::level::info, "the planner " + decision.news(), fields);
  if (on_decision_)
    on_decision_(decision);
}

}  // namespace dynamo
