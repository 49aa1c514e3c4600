/// The scheduler's speculative decoding. A guessed token is one more row of the step, and its sample counts only if the
/// sample before it draws that very token. Draws are keyed by position, so they are those of steps without guesses.
#include <algorithm>

#include "engine/scheduler/scheduled_sequence.hpp"
#include "engine/timing/step_fit.hpp"

namespace dynamo {
namespace {

/// Costs that have been fitted to steps of one size say little of another row.
constexpr double lowest_useful_chance = 0.2;

}  // namespace

/// A row pays if its chance to count is above its cost, in units of what a token costs without guesses.
scheduler::guess_budget scheduler::budget_for_guesses() const {
  if (!limits_.speculates)
    return {};
  step_work work;
  for (const auto* who : admitted_) {
    if (who->pending_tokens() > 1)
      return {};  // A prompt's tokens always count.
    if (who->pending_tokens() == 1)
      work.add_stream(who->kv.length());
  }
  const auto costs = steps_ != nullptr && steps_->has_seen_step() ? steps_->costs() : step_fit::typical;
  return {.rows = limits_.max_batch - static_cast<int>(work.streams),
          .least_chance = std::max(costs.of_streams(work) / costs.of(work), lowest_useful_chance)};
}

void scheduler::plan_guesses(sequence& who, guess_budget& budget) {
  if (budget.rows <= 0 || who.what != duty::generate || who.rules.looks_at_output() || !who.images.empty())
    return;
  const int length = who.kv.length();
  const auto longest = static_cast<int>(std::min<std::int64_t>(limits_.context_length, capacity_tokens()));
  const int most = std::min(
      {budget.rows, longest - length - 1, who.rules.tokens_left() - 1, who.credit - who.rules.output_tokens() - 1});
  auto guesses = who.lookup.guess(who.kv.tokens(), most, budget.least_chance);
  // No guess takes a block that a stream may soon need.
  while (who.kv.missing_blocks(static_cast<int>(guesses.size())) >
         std::max<std::ptrdiff_t>(pool_.available(who.kv.group()) - std::ssize(admitted_), 0))
    guesses = guesses.first(guesses.size() - 1);
  const auto count = static_cast<int>(guesses.size());
  if (count == 0)
    return;
  who.kv.allocate_missing(count);
  auto& run = plan_->sequences.back();
  plan_->block_tables.resize(run.first_block);
  plan_->block_tables.insert(plan_->block_tables.end(), who.kv.blocks().begin(), who.kv.blocks().end());
  for (int index = 0; index < count; ++index) {
    plan_->tokens.push_back(guesses[index]);
    plan_->positions.push_back(length + index);
    who.rules.request_sample(length + index + 1, index + 1, *plan_);
  }
  if (!plan_->heights.empty())
    complete_axes(*plan_);
  run.token_count += count;
  run.guesses = count;
  in_flight_.back().guesses = guesses;
  budget.rows -= count;
  guessed_tokens_ += count;
}

}  // namespace dynamo
