#include "engine/scheduler/scheduler.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>
#include <utility>

#include "engine/executor.hpp"
#include "engine/kv/block_chain.hpp"
#include "engine/kv/eviction/policies.hpp"
#include "engine/scheduler/scheduled_sequence.hpp"
#include "transport/error.hpp"

namespace dynamo {

int scheduler_limits::max_step_tokens() const {
  return (prefill_chunk > 0 ? prefill_chunk : largest_auto_chunk) + max_batch;
}

scheduler::scheduler(scheduler_limits limits)
    : limits_{std::move(limits)},
      eviction_{make_eviction_policy(limits_.eviction, limits_.block_size)},
      pool_{limits_.total_blocks, *eviction_, limits_.groups} {}

scheduler::~scheduler() = default;

backlog scheduler::on_hand() const {
  backlog sum{.blocks = pool_.used()};
  const int size = limits_.block_size;
  absl::flat_hash_map<block_hash, const sequence*> first_in_need;
  const auto count = [&](const sequence* who) {
    if (who->paused() || who->idle) {
      sum.blocks -= static_cast<int>(who->kv.blocks().size());
      return;
    }
    ++sum.sequences;
    const int length = who->kv.length();
    int done = who->admitted ? who->kv.computed() : who->expected_hit;
    if (!who->admitted)
      sum.blocks += who->kv.missing_blocks() - done / size;
    if (const auto hashes = who->kv.hashes(); done + size < length) {
      // A common prefix will be computed and held once.
      const auto* first = first_in_need.try_emplace(hashes[done / size], who).first->second;
      const int shared = first == who ? 0 : static_cast<int>(common_blocks(hashes, first->kv.hashes())) - done / size;
      sum.blocks -= shared;
      done += shared * size;
    }
    done = std::max(done, who->expected_restore);
    if (who->what != duty::export_kv)
      sum.work.add_stream(length);
    if (who->what != duty::export_kv && who->expected_output > 0)
      sum.leaving += std::min(static_cast<double>(who->rules.output_tokens()) / who->expected_output, 1.0);
    if (who->what != duty::import_kv && length - done > 1)
      sum.work.add_prompt(done, length);
  };
  for (const auto* who : admitted_) {
    count(who);
    std::ranges::for_each(who->followers, count);
  }
  std::ranges::for_each(waiting_, count);
  sum.blocks = std::max(sum.blocks, 0);  // Paused sequences may share theirs.
  return sum;
}

std::vector<sequence_id> scheduler::movable() const {
  std::vector<sequence_id> ids;
  for (const auto& [id, who] : sequences_)
    if (who->what == duty::generate && (who->answered || !who->admitted))
      ids.push_back(id);
  std::ranges::sort(ids);
  return ids;
}

absl::Status scheduler::check(const pb::Sequence& request) const {
  const int length = request.prompt_size() + request.output_size();
  if (request.prompt().empty())
    return invalid("the prompt is empty");
  if (length >= limits_.context_length)
    return make_error(absl::StatusCode::kOutOfRange, "the prompt has {} tokens, and the model's context holds {}",
                      length, limits_.context_length);
  DYNAMO_RETURN_IF_ERROR(check_fits_pool(length, capacity_tokens()));
  for (const auto* tokens : {&request.prompt(), &request.output()})
    for (const auto token : *tokens)
      if (token < 0 || token >= limits_.vocab_size)
        return invalid("token {} is outside the model's vocabulary of {}", token, limits_.vocab_size);
  if (!request.images().empty() && limits_.embedding_width == 0)
    return invalid("the model takes no images");
  return check_images(request);
}

absl::Status scheduler::add(const pb::Sequence& request, duty what, int credit, time_point now, const peer_hint& hint) {
  DYNAMO_RETURN_IF_ERROR(check(request));
  auto [entry, is_new] = sequences_.try_emplace(request.id());
  if (!is_new)
    return make_error(absl::StatusCode::kAlreadyExists, "sequence {} is here already", request.id());
  entry->second = std::make_shared<sequence>(request, pool_, limits_);
  auto& added = *entry->second;
  added.what = what;
  // A decode worker holds blocks for an export until it is done, so even an idle one must get its turns.
  if (added.idle && what == duty::export_kv)
    added.rank = {.priority = std::numeric_limits<double>::lowest()};
  added.credit = credit;
  added.arrived = now;
  added.times = timetable{request, now};
  added.kv.set_use(eviction_->on_arrival(added.kv.hashes(), request.hints(), now));
  added.expected_hit = added.kv.cached_tokens();
  added.hint = hint;
  if (backing_ != nullptr)
    added.expected_restore = backing_->on_arrival(added.kv.reusable(), hint) * limits_.block_size;
  waiting_.push_back(&added);
  return absl::OkStatus();
}

void scheduler::remove(sequence_id id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end())
    return;
  auto* who = found->second.get();
  who->removed = true;
  if (who->restoring)
    backing_->cancel_restore(who->kv);
  pass_down(*who);
  release_followers(*who);
  std::erase(reserved_, id);
  if (who->admitted)
    std::erase(admitted_, who);
  else if (who->leader != nullptr)
    std::erase(who->leader->followers, who);
  else
    std::erase(waiting_, who);
  sequences_.erase(found);
}

void scheduler::pass_down(const sequence& who) {
  if (backing_ != nullptr)
    backing_->keep(who.kv);
}

void scheduler::grant(sequence_id id, int credit) {
  if (const auto found = sequences_.find(id); found != sequences_.end())
    found->second->credit = std::max(found->second->credit, credit);
}

void scheduler::constrain(sequence_id id, std::shared_ptr<token_constraint> constraint) {
  if (const auto found = sequences_.find(id); found != sequences_.end())
    found->second->rules.constrain(std::move(constraint), limits_.vocab_size);
}

scheduler::sequence& scheduler::at(sequence_id id) const {
  const auto found = sequences_.find(id);
  DYNAMO_ASSERT(found != sequences_.end());
  return *found->second;
}

const block_table* scheduler::table(sequence_id id) const {
  const auto& who = at(id);
  return who.admitted ? &who.kv : nullptr;
}

pb::Prefill scheduler::prefill_record(sequence_id id, time_point now) const {
  const auto& who = at(id);
  auto record = who.imported.value_or(pb::Prefill{});
  if (!who.images.empty())
    *record.mutable_encoding() = who.images.record(record.encoding());
  if (who.imported)
    return record;
  const auto started = who.first_planned.value_or(now);
  record.set_prompt_tokens(who.prompt_tokens);
  record.set_cached_tokens(std::min(who.cached_tokens, who.prompt_tokens));
  record.set_wait_ms(to_milliseconds(started - who.arrived));
  record.set_compute_ms(to_milliseconds(now - started));
  if (who.restored)
    *record.mutable_restored() = *who.restored;
  return record;
}

pb::Prefill scheduler::finish_prompt(sequence_id id, time_point now) {
  auto record = prefill_record(id, now);
  const auto& who = at(id);
  if (backing_ != nullptr && who.pin_ttl.count() > 0) {
    const int blocks = std::min(who.kv.computed_blocks(), who.prompt_tokens / limits_.block_size);
    // A prefill worker may have granted more.
    if (auto granted = backing_->pin(who.kv, blocks, who.pin_ttl); granted.tokens() >= record.pin().tokens())
      *record.mutable_pin() = std::move(granted);
  }
  pass_down(who);
  return record;
}

void scheduler::finish_import(sequence_id id, const pb::Prefill& record) {
  auto& who = at(id);
  DYNAMO_ASSERT(who.what == duty::import_kv && who.admitted);
  who.kv.advance(who.kv.length() - 1 - who.kv.computed());
  who.what = duty::generate;
  who.imported = record;
  release_followers(who);
}

void scheduler::abandon_import(sequence_id id) {
  auto& who = at(id);
  DYNAMO_ASSERT(who.what == duty::import_kv);
  who.what = duty::generate;
  release_followers(who);
  std::erase(reserved_, id);
  if (who.admitted)
    preempt(who);
}

std::vector<sequence_id> scheduler::take_reserved() {
  return std::exchange(reserved_, {});
}

const batch_plan* scheduler::plan_step(time_point now) {
  if (!in_flight_.empty())
    return nullptr;
  grow_running();
  admit(now);
  plan_->clear();
  plan_streams(now);
  plan_prompts(now);
  return in_flight_.empty() ? nullptr : plan_;
}

/// The streams of tenants with much in flight sit out a few steps in a row for the first token of one with little.
void scheduler::plan_streams(time_point now) {
  const auto has_way = [](const sequence* who) {
    return who->rank.is_light && !who->answered && who->rank.awaited && who->ready_tokens() > 0 &&
           who->kv.missing_blocks() == 0;
  };
  const auto first = std::ranges::find_if(admitted_, has_way);
  const bool yields = first != admitted_.end() && steps_sat_out_ < turn_keeper::most_passes;
  steps_sat_out_ = yields ? steps_sat_out_ + 1 : 0;
  auto budget = budget_for_guesses();
  for (auto* who : admitted_) {
    const bool sits_out = yields && !who->rank.is_light && who->rank < (*first)->rank;
    if (who->pending_tokens() == 1 && who->rank.awaited && who->kv.missing_blocks() == 0 && who->ready_tokens() == 1 &&
        std::ssize(in_flight_) < limits_.max_batch && !sits_out) {
      plan_tokens(*who, 1, now);
      plan_guesses(*who, budget);
    }
  }
}

bool scheduler::goes_on_after_step(const sequence& who) const {
  const int length = who.kv.length() + 1;
  return !who.removed && who.rules.tokens_left() > 1 && who.rules.output_tokens() + 1 < who.credit &&
         length < limits_.context_length && length <= capacity_tokens();
}

const batch_plan* scheduler::plan_ahead(time_point now) {
  if (in_flight_.empty() || !earlier_.empty())
    return nullptr;
  std::vector<int> blocks(pool_.groups());
  urgency least = in_flight_.front().who->rank;
  bool has_streams = false;
  for (const auto& [who, tokens, sampled, guesses] : in_flight_) {
    if (!sampled || !who->rank.awaited || who->rules.looks_at_output())
      return nullptr;
    if (!goes_on_after_step(*who))
      continue;
    blocks[who->kv.group()] += who->kv.missing_blocks(1);
    if (blocks[who->kv.group()] > pool_.available(who->kv.group()))
      return nullptr;
    least = std::min(least, who->rank);
    has_streams = true;
  }
  const auto is_left_out = [](const sequence* who) { return who->in_step == 0 && who->pending_tokens() > 0; };
  // A sequence in a step cannot be preempted.
  const auto may_preempt = [&](const sequence* who) { return !who->paused() && who->rank > least; };
  if (!has_streams || std::ranges::any_of(admitted_, is_left_out) || std::ranges::any_of(waiting_, may_preempt))
    return nullptr;

  std::swap(earlier_, in_flight_);
  plan_ = &plans_[plan_ == plans_.data() ? 1 : 0];
  plan_->clear();
  for (int sample = 0; sample < std::ssize(earlier_); ++sample) {
    if (auto& who = *earlier_[sample].who; goes_on_after_step(who)) {
      who.kv.allocate_missing(1);
      plan_tokens(who, 1, now, sample);
    }
  }
  return plan_;
}

void scheduler::plan_tokens(sequence& who, int count, time_point now, std::optional<int> drawn_by) {
  const int first = drawn_by ? who.kv.length() : who.kv.computed();
  plan_->sequences.push_back({
      .first_token = static_cast<int>(plan_->tokens.size()),
      .token_count = count,
      .first_position = first,
      .first_block = static_cast<int>(plan_->block_tables.size()),
      .prompt_tokens = who.prompt_tokens,
  });
  if (drawn_by)
    plan_->tokens.push_back(~*drawn_by);
  else
    std::ranges::copy(who.kv.tokens().subspan(first, count), std::back_inserter(plan_->tokens));
  plan_->positions.resize(plan_->tokens.size());
  std::iota(plan_->positions.end() - count, plan_->positions.end(), first);
  if (!who.images.empty())
    who.images.add_to(*plan_);
  if (!plan_->heights.empty())
    complete_axes(*plan_);
  const auto blocks = who.kv.blocks().first((first + count - 1) / limits_.block_size + 1);
  plan_->block_tables.insert(plan_->block_tables.end(), blocks.begin(), blocks.end());
  const bool sampled = first + count >= who.kv.length();
  if (sampled)
    who.rules.request_sample(first + count, drawn_by ? 1 : 0, *plan_);
  who.first_planned = who.first_planned.value_or(now);
  ++who.in_step;
  in_flight_.push_back({sequences_.at(who.id), count, sampled});
}

std::vector<pb::SequenceUpdate> scheduler::complete(std::span<const sample_result> results, time_point now) {
  auto& step = earlier_.empty() ? in_flight_ : earlier_;
  std::vector<pb::SequenceUpdate> updates;
  updates.reserve(results.size());
  for (const auto& [who, tokens, sampled, guesses] : step) {
    --who->in_step;
    // One that was removed during the step before has not been given the token that this one took.
    who->kv.advance(std::min(tokens, who->kv.length() - who->kv.computed()));
    if (!sampled)
      continue;
    DYNAMO_ASSERT(results.size() > guesses.size());
    const auto drawn = std::exchange(results, results.subspan(guesses.size() + 1));
    if (who->removed)
      continue;
    auto& update = updates.emplace_back();
    update.set_id(who->id);
    accept(*who, drawn[0], now, update);
    for (std::size_t i = 0;
         i < guesses.size() && update.finish() == pb::UNFINISHED && drawn[i].chosen.token == guesses[i]; ++i) {
      who->kv.advance(1);
      ++good_guesses_;
      accept(*who, drawn[i + 1], now, update);
    }
    if (update.finish() != pb::UNFINISHED) {
      who->kv.set_use(eviction_->on_departure(who->kv.use(), who->kv.hashes(), who->prompt_tokens, now));
      remove(who->id);
    }
  }
  DYNAMO_ASSERT(results.empty());
  step.clear();
  return updates;
}

void scheduler::accept(sequence& who, const sample_result& result, time_point now, pb::SequenceUpdate& update) {
  if (!std::exchange(who.answered, true))
    *update.mutable_prefill() = finish_prompt(who.id, now);
  if (result.chosen.token == no_more_tokens) {
    update.set_finish(pb::EXHAUSTED);
    return;
  }
  auto& token = *update.add_tokens();
  token.set_id(result.chosen.token);
  if (who.rules.wants_logprobs()) {
    token.set_logprob(result.chosen.logprob);
    for (const auto& [id, logprob] : std::span{result.alternatives}.first(result.alternative_count)) {
      auto& alternative = *token.add_alternatives();
      alternative.set_token(id);
      alternative.set_logprob(logprob);
    }
  }
  who.kv.append(token.id());
  who.lookup.observe(token.id());
  who.times.note_token(now);
  update.set_finish(who.rules.accept(token.id()));
  if (update.finish() == pb::FAILED)
    update =
        failed_update(who.id, invalid("no token fits the reply's grammar, `min_tokens` and `stop_token_ids` together"));
  const bool is_full = who.kv.length() >= limits_.context_length || who.kv.length() > capacity_tokens();
  if (is_full && update.finish() == pb::UNFINISHED)
    update.set_finish(pb::LENGTH);
}

}  // namespace dynamo
