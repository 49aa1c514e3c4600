#include "actors/planner/traffic_ledger.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/timing/slo.hpp"

namespace dynamo {
namespace {

constexpr double shortest_span = 0.5;  // Seconds.

using sums = pb::TrafficCounts;
using field = std::pair<double (sums::*)() const, void (sums::*)(double)>;

constexpr std::array fields{field{&sums::requests, &sums::set_requests},
                            field{&sums::prompt_tokens, &sums::set_prompt_tokens},
                            field{&sums::output_tokens, &sums::set_output_tokens},
                            field{&sums::output_context, &sums::set_output_context},
                            field{&sums::ended, &sums::set_ended},
                            field{&sums::ended_tokens, &sums::set_ended_tokens},
                            field{&sums::prompts, &sums::set_prompts},
                            field{&sums::answered_tokens, &sums::set_answered_tokens},
                            field{&sums::computed_tokens, &sums::set_computed_tokens},
                            field{&sums::computed_context, &sums::set_computed_context},
                            field{&sums::ttft_seconds, &sums::set_ttft_seconds},
                            field{&sums::slow_starts, &sums::set_slow_starts},
                            field{&sums::streams, &sums::set_streams},
                            field{&sums::timed_streams, &sums::set_timed_streams},
                            field{&sums::itl_seconds, &sums::set_itl_seconds},
                            field{&sums::slow_streams, &sums::set_slow_streams}};

void add_report(std::map<std::string, model_rates>& rates, const pb::Traffic& report, double factor) {
  for (const auto& model : report.models()) {
    auto& into = rates[model.model()];
    add_counts(into.counts, model.counts(), factor);
    for (const auto& pool : model.pools())
      add_counts(into.pools[pool.node()].counts, pool.counts(), factor);
  }
}

void tighten(pb::Slo& slo, const pb::Slo& other) {
  constexpr double typical_prefill = 0.2;
  if (itl_limit(other) < itl_limit(slo))
    slo.set_itl_ms(other.itl_ms());
  if (ttft_limit(other, typical_prefill) < ttft_limit(slo, typical_prefill)) {
    slo.set_ttft_ms(other.ttft_ms());
    slo.set_ttft_slowdown(other.ttft_slowdown());
  }
}

}  // namespace

void add_counts(pb::TrafficCounts& counts, const pb::TrafficCounts& more, double factor) {
  for (const auto& [get, set] : fields)
    (counts.*set)((counts.*get)() + factor * (more.*get)());
}

void traffic_ledger::set_gateways(const std::set<replica_id>& gateways, bool some_unlinked) {
  std::erase_if(accounts_, [&](const auto& entry) { return !gateways.contains(entry.first); });
  for (const auto gateway : gateways)
    accounts_.try_emplace(gateway);
  some_unlinked_ = some_unlinked;
}

void traffic_ledger::add(replica_id gateway, pb::Traffic report, time_point now) {
  const auto found = accounts_.find(gateway);
  if (found == accounts_.end())
    return;
  auto& from = found->second;
  if (!from.counted)
    from.counted = report;
  from.latest = std::move(report);
  from.heard = now;
}

std::optional<traffic_sample> traffic_ledger::sample(time_point now) {
  traffic_sample result;
  std::size_t heard = 0;
  for (auto& [gateway, from] : accounts_) {
    if (!from.counted || now - from.heard > silence)
      continue;
    if (const double span = from.latest.seconds() - from.counted->seconds(); span >= shortest_span) {
      auto& rates = from.rates.emplace();
      add_report(rates, from.latest, 1 / span);
      add_report(rates, *from.counted, -1 / span);
      from.counted = from.latest;
    }
    if (!from.rates)
      continue;
    ++heard;
    tighten(result.slo, from.latest.slo());
    for (const auto& [key, rates] : *from.rates) {
      add_counts(result.models[key].counts, rates.counts);
      for (const auto& [node, pool] : rates.pools)
        add_counts(result.models[key].pools[node].counts, pool.counts);
    }
    for (const auto& model : from.latest.models()) {
      auto& into = result.models[model.model()];
      into.in_flight += model.in_flight();
      into.waiting += model.waiting();
      into.waiting_tokens += static_cast<double>(model.waiting_tokens());
      for (const auto& pool : model.pools())
        std::ranges::copy(pool.slow_starts(), std::back_inserter(into.pools[pool.node()].slow_starts));
    }
  }
  result.is_complete = heard == accounts_.size() && !some_unlinked_;
  return heard > 0 ? std::optional{std::move(result)} : std::nullopt;
}

}  // namespace dynamo
