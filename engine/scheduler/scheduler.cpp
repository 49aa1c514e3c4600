#include "engine/scheduler/scheduler.hpp"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/executor.hpp"
#include "engine/kv/block_chain.hpp"
#include "engine/kv/eviction/policies.hpp"
#include "engine/scheduler/token_rules.hpp"

namespace dynamo {
namespace {

// A prompt's chunk delays every stream in its step, and a small chunk reads the weights more often.
constexpr int auto_chunk_alone = 512;
constexpr int auto_chunk_beside_streams = 128;

}  // namespace

int scheduler_limits::max_step_tokens() const {
  return (prefill_chunk > 0 ? prefill_chunk : auto_chunk_alone) + max_batch;
}

struct scheduler::sequence {
  sequence(const pb::Sequence& request, block_pool& pool, const scheduler_limits& limits)
      : id{request.id()},
        prompt_tokens{request.prompt_size()},
        kv{pool, limits.block_size, root_hash(limits.model_revision, request.cache_salt())},
        rules{request} {
    for (const auto token : request.prompt())
      kv.append(token);
    for (const auto token : request.output())
      kv.append(token);
  }

  bool paused() const { return what == duty::generate && rules.output_tokens() >= credit; }

  /// Tokens that this worker could compute for it now.
  int pending_tokens() const {
    if (what == duty::import_kv || paused())
      return 0;
    return kv.length() - kv.computed() - (what == duty::export_kv ? 1 : 0);
  }

  /// Whether it needs, or soon will need, a place in the batch.
  bool running() const { return what == duty::import_kv || pending_tokens() > 0; }

  sequence_id id;
  int prompt_tokens;
  block_table kv;
  token_rules rules;
  duty what = duty::generate;
  int credit = 0;
  bool admitted = false;
  bool removed = false;
  bool answered = false;
  int cached_tokens = 0;
  int expected_hit = 0;  // What the cache held of it when it came.
  time_point arrived;
  std::optional<time_point> first_planned;
  std::optional<pb::Prefill> imported;
  // Imports with a common prefix fetch it once: the later ones leave the queue until the first has it.
  sequence* leader = nullptr;
  std::vector<sequence*> followers;
};

scheduler::scheduler(scheduler_limits limits)
    : limits_{std::move(limits)},
      eviction_{make_eviction_policy(limits_.eviction, limits_.block_size)},
      pool_{limits_.total_blocks, *eviction_} {}

scheduler::~scheduler() = default;

backlog scheduler::on_hand() const {
  backlog sum{.blocks = pool_.used()};
  const int size = limits_.block_size;
  absl::flat_hash_map<block_hash, const sequence*> first_to_need;
  const auto count = [&](const sequence* who) {
    if (who->paused()) {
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
      const auto* first = first_to_need.try_emplace(hashes[done / size], who).first->second;
      const int shared = first == who ? 0 : static_cast<int>(common_blocks(hashes, first->kv.hashes())) - done / size;
      sum.blocks -= shared;
      done += shared * size;
    }
    if (who->what != duty::export_kv)
      sum.work.add_stream(length);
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
  return absl::OkStatus();
}

absl::Status scheduler::add(const pb::Sequence& request, duty what, int credit, time_point now) {
  DYNAMO_RETURN_IF_ERROR(check(request));
  auto [entry, is_new] = sequences_.try_emplace(request.id());
  if (!is_new)
    return make_error(absl::StatusCode::kAlreadyExists, "sequence {} is here already", request.id());
  entry->second = std::make_shared<sequence>(request, pool_, limits_);
  auto& added = *entry->second;
  added.what = what;
  added.credit = credit;
  added.arrived = now;
  added.kv.set_use(eviction_->on_arrival(added.kv.hashes(), request.hints(), now));
  added.expected_hit = added.kv.cached_tokens();
  waiting_.push_back(&added);
  return absl::OkStatus();
}

void scheduler::remove(sequence_id id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end())
    return;
  auto* who = found->second.get();
  who->removed = true;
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

void scheduler::grant(sequence_id id, int credit) {
  if (const auto found = sequences_.find(id); found != sequences_.end())
    found->second->credit = std::max(found->second->credit, credit);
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
  if (who.imported)
    return *who.imported;
  const auto started = who.first_planned.value_or(now);
  pb::Prefill record;
  record.set_prompt_tokens(who.prompt_tokens);
  record.set_cached_tokens(std::min(who.cached_tokens, who.prompt_tokens));
  record.set_wait_ms(to_milliseconds(started - who.arrived));
  record.set_compute_ms(to_milliseconds(now - started));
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

scheduler::sequence* scheduler::importer_of(const block_hash* hash) const {
  const auto found = std::ranges::find_if(admitted_, [hash](const sequence* who) {
    const auto* first = who->what == duty::import_kv ? who->kv.next_reusable() : nullptr;
    return hash != nullptr && first != nullptr && *first == *hash;
  });
  return found == admitted_.end() ? nullptr : *found;
}

void scheduler::release_followers(sequence& leader) {
  for (auto* follower : leader.followers)
    follower->leader = nullptr;
  waiting_.insert(waiting_.begin(), leader.followers.begin(), leader.followers.end());
  leader.followers.clear();
}

void scheduler::admit() {
  if (waiting_.empty())
    return;
  auto running = static_cast<int>(std::ranges::count_if(admitted_, &sequence::running));
  while (running < limits_.max_batch) {
    const auto found = std::ranges::find_if_not(waiting_, &sequence::paused);
    if (found == waiting_.end())
      return;
    auto* next = *found;
    if (try_admit(*next, running)) {
      waiting_.erase(found);
      running += next->admitted && next->running() ? 1 : 0;
    } else if (!preempt_paused()) {
      return;
    }
  }
}

/// Takes all the blocks or none, so that two prompts never starve each other half admitted. False if it must stay
/// in the queue.
bool scheduler::try_admit(sequence& next, int running) {
  const int cached = next.kv.reuse_cached();
  next.leader = next.what == duty::import_kv ? importer_of(next.kv.next_reusable()) : nullptr;
  if (next.leader != nullptr) {
    next.kv.release();
    next.leader->followers.push_back(&next);
    return true;
  }
  // A spare block for each running stream keeps the newcomer from being preempted at once.
  const int spare = next.what == duty::export_kv ? 0 : running;
  if (next.kv.missing_blocks() + spare > pool_.available()) {
    next.kv.release();
    return false;
  }
  next.kv.allocate_missing();
  if (!next.first_planned)
    next.cached_tokens = cached;
  next.admitted = true;
  admitted_.push_back(&next);
  if (next.what == duty::import_kv)
    reserved_.push_back(next.id);
  return true;
}

bool scheduler::preempt_paused() {
  // A sequence pauses when a step completes, so a paused one is in no step.
  const auto found = std::ranges::find_if(admitted_, &sequence::paused);
  if (found == admitted_.end())
    return false;
  preempt(**found);
  return true;
}

void scheduler::preempt(sequence& victim) {
  victim.kv.release();
  victim.admitted = false;
  std::erase(admitted_, &victim);
  waiting_.push_front(&victim);
  ++preemptions_;
}

/// Finds a slot for the newest token of each stream, oldest stream first.
void scheduler::grow_running() {
  const auto is_short = [](const sequence* who) { return !who->paused() && who->kv.missing_blocks() > 0; };
  for (auto next = admitted_.begin(); (next = std::find_if(next, admitted_.end(), is_short)) != admitted_.end();) {
    if (pool_.available() >= (*next)->kv.missing_blocks()) {
      (*next)->kv.allocate_missing();
      continue;
    }
    // Blocks in transit cannot be taken. The search ends at the short sequence itself, at the latest.
    if (!preempt_paused())
      preempt(**std::find_if(admitted_.rbegin(), admitted_.rend(),
                             [](const sequence* who) { return who->what == duty::generate; }));
    next = admitted_.begin();
  }
}

const batch_plan* scheduler::plan_step(time_point now) {
  if (!in_flight_.empty())
    return nullptr;
  grow_running();
  admit();
  plan_.clear();
  const auto has_room = [this] { return std::ssize(in_flight_) < limits_.max_batch; };

  for (auto* who : admitted_)
    if (who->pending_tokens() == 1 && has_room())
      plan_tokens(*who, 1, now);

  int budget = in_flight_.empty() ? auto_chunk_alone : auto_chunk_beside_streams;
  if (limits_.prefill_chunk > 0)
    budget = limits_.prefill_chunk;
  absl::flat_hash_set<block_hash> under_way;
  for (auto* who : admitted_) {
    if (who->pending_tokens() <= 1 || budget == 0 || !has_room())
      continue;
    // Prompts with a common prefix compute it once: the later one waits a step and then finds it in the cache.
    const int reused = who->kv.reuse_cached();
    if (!who->answered)
      who->cached_tokens += reused;
    const auto* next_block = who->kv.next_reusable();
    if (who->pending_tokens() == 0 || (next_block != nullptr && !under_way.insert(*next_block).second))
      continue;
    const int count = std::min(who->pending_tokens(), budget);
    budget -= count;
    plan_tokens(*who, count, now);
  }
  return in_flight_.empty() ? nullptr : &plan_;
}

void scheduler::plan_tokens(sequence& who, int count, time_point now) {
  const int first = who.kv.computed();
  plan_.sequences.push_back({
      .first_token = static_cast<int>(plan_.tokens.size()),
      .token_count = count,
      .first_position = first,
      .first_block = static_cast<int>(plan_.block_tables.size()),
      .prompt_tokens = who.prompt_tokens,
  });
  for (int position = first; position < first + count; ++position) {
    plan_.tokens.push_back(who.kv.tokens()[position]);
    plan_.positions.push_back(position);
  }
  const auto blocks = who.kv.blocks().first((first + count - 1) / limits_.block_size + 1);
  plan_.block_tables.insert(plan_.block_tables.end(), blocks.begin(), blocks.end());
  const bool sampled = first + count == who.kv.length();
  if (sampled)
    who.rules.request_sample(who.kv.length(), plan_);
  who.first_planned = who.first_planned.value_or(now);
  in_flight_.push_back({sequences_.at(who.id), count, sampled});
}

std::vector<pb::SequenceUpdate> scheduler::complete(std::span<const sample_result> results, time_point now) {
  DYNAMO_ASSERT(results.size() == plan_.samples.size());
  std::vector<pb::SequenceUpdate> updates;
  auto result = results.begin();
  for (const auto& [who, tokens, sampled] : std::exchange(in_flight_, {})) {
    who->kv.advance(tokens);
    if (!sampled)
      continue;
    const auto& drawn = *result++;
    if (who->removed)
      continue;
    updates.push_back(accept(*who, drawn, now));
    if (updates.back().finish() != pb::UNFINISHED) {
      who->kv.set_use(eviction_->on_departure(who->kv.use(), who->kv.hashes(), who->prompt_tokens, now));
      remove(who->id);
    }
  }
  return updates;
}

pb::SequenceUpdate scheduler::accept(sequence& who, const sample_result& result, time_point now) {
  pb::SequenceUpdate update;
  update.set_id(who.id);
  if (!std::exchange(who.answered, true))
    *update.mutable_prefill() = prefill_record(who.id, now);
  if (result.chosen.token == no_more_tokens) {
    update.set_finish(pb::EXHAUSTED);
    return update;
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
  update.set_finish(who.rules.accept(token.id()));
  const bool is_full = who.kv.length() >= limits_.context_length || who.kv.length() > capacity_tokens();
  if (is_full && update.finish() == pb::UNFINISHED)
    update.set_finish(pb::LENGTH);
  return update;
}

}  // namespace dynamo
