/// The scheduler's choice of the prompt tokens in a step.
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/scheduler/scheduled_sequence.hpp"
#include "engine/timing/step_fit.hpp"

namespace dynamo {
namespace {

/// For work that something more urgent may soon have to wait for.
constexpr int yielding_chunk = 32;

}  // namespace

void scheduler::plan_prompts(time_point now) {
  std::vector<sequence*> prompts;
  std::ranges::copy_if(admitted_, std::back_inserter(prompts), [this](const sequence* who) {
    return (who->rank.awaited ? who->pending_tokens() > 1 : who->pending_tokens() > 0 && in_flight_.empty()) &&
           who->kv.missing_blocks() == 0;
  });
  std::ranges::for_each(prompts, &sequence::reuse_cached);
  std::erase_if(prompts, [](const sequence* who) { return !who->images.empty() && who->ready_tokens() == 0; });
  if (prompts.empty())
    return;
  const sequence* oldest = nullptr;
  for (auto* who : prompts)
    oldest = who->has_waited_longer(oldest) ? who : oldest;
  const bool is_owed = oldest != nullptr && chunks_.favours_oldest(now - oldest->arrived);
  const auto claim = [&](const sequence* who) { return std::pair{is_owed && who == oldest, who->rank}; };
  std::ranges::stable_sort(prompts, std::greater{}, claim);

  const auto rank = prompts.front()->rank;
  const auto lesser = std::ranges::find_if(prompts, [&](const sequence* who) { return who->rank != rank; });
  auto budget = pace_prompts({prompts.begin(), lesser}, now);
  const auto will_be_kept_waiting = [&](const sequence* who) { return who->restoring && who->rank > rank; };
  if (prompts.front()->idle || std::ranges::any_of(admitted_, will_be_kept_waiting))
    budget.most = std::min(budget.most, yielding_chunk);

  absl::flat_hash_set<block_hash> under_way;
  const auto planned_before = in_flight_.size();
  for (auto* who : prompts) {
    // A less urgent prompt would only make the step longer for those before it.
    const bool would_delay = who->rank < rank && in_flight_.size() > planned_before;
    if (would_delay || std::max(std::ssize(in_flight_), std::ssize(plan_->samples)) >= limits_.max_batch)
      break;
    // Prompts with a common prefix compute it once: the later one waits a step and then finds it in the cache.
    const auto* next_block = who->kv.block_under_way();
    if (who->pending_tokens() == 0 || (next_block != nullptr && !under_way.insert(*next_block).second))
      continue;
    const int count = budget.take(who->kv.computed(), who->ready_tokens());
    if (count == 0)
      break;
    plan_tokens(*who, count, now);
  }
  chunks_.note_turn(oldest != nullptr && oldest->in_step == 0 && oldest->rank < rank);
}

allowance scheduler::pace_prompts(std::span<sequence*> prompts, time_point now) const {
  if (limits_.prefill_chunk > 0 || steps_ == nullptr || !steps_->has_seen_prompt()) {
    const int unmeasured = in_flight_.empty() ? step_pacer::chunk_alone : step_pacer::chunk_beside_streams;
    const int tokens = limits_.prefill_chunk > 0 ? limits_.prefill_chunk : unmeasured;
    return {.least = tokens, .most = tokens};
  }
  step_pacer pacer{steps_->costs(), now};
  for (const auto& each : in_flight_)
    pacer.add_stream(each.who->times, each.who->kv.length());
  for (const auto* who : prompts)
    pacer.add_prompt(who->times, who->kv.computed(), who->kv.length());
  if (prompts.size() > 1) {
    const std::vector<sequence*> by_age{prompts.begin(), prompts.end()};
    std::ranges::transform(pacer.order(), prompts.begin(), [&](std::size_t place) { return by_age[place]; });
  }
  return pacer.allow(limits_.largest_auto_chunk);
}

}  // namespace dynamo
