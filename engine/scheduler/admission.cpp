/// The scheduler's choice of who holds blocks.
#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/scheduler/scheduled_sequence.hpp"

namespace dynamo {

namespace {

/// Whether `other` begins with at least half of what `table` has yet to get.
bool covers_most_of(const block_table& other, const block_table& table) {
  const int shared = static_cast<int>(common_blocks(other.hashes(), table.hashes())) - table.computed_blocks();
  return 2 * shared >= std::ssize(table.reusable());
}

}  // namespace

void scheduler::admit(time_point now) {
  while (!waiting_.empty()) {
    const auto running = static_cast<int>(std::ranges::count_if(admitted_, &sequence::running));
    sequence* first = nullptr;
    sequence* oldest = nullptr;
    for (auto* who : waiting_) {
      if (who->paused())
        continue;
      if (first == nullptr || who->rank > first->rank)
        first = who;
      if (who->has_waited_longer(oldest))
        oldest = who;
    }
    if (first == nullptr)
      return;
    // Room that comes of itself is kept for one that is owed a turn. Room that an urgent one has made is its own.
    const bool passes_oldest = oldest != nullptr && oldest->rank < first->rank;
    const bool is_owed = passes_oldest && !first->has_made_room && admissions_.favours_oldest(now - oldest->arrived);
    auto& next = is_owed ? *oldest : *first;
    const bool has_place = running < limits_.max_batch;
    if (has_place && try_admit(next)) {
      std::erase(waiting_, &next);
      admissions_.note_turn(passes_oldest && !is_owed);
      next.has_made_room = false;
      next.yields_left = is_owed ? 0 : next.yields_left;
      continue;
    }
    const bool freed_blocks = has_place && !next.idle && preempt_paused(next.kv.group());
    if (!freed_blocks && !make_room_for(*first, running))
      return;
  }
}

std::optional<sequence_id> scheduler::idle_in_the_way() const {
  const auto cannot_yield = [](const sequence* who) { return who->idle && who->what != duty::generate; };
  const auto found = std::ranges::find_if(admitted_, cannot_yield);
  const auto is_awaited = [](const sequence* who) { return !who->idle && !who->paused(); };
  return found != admitted_.end() && std::ranges::any_of(waiting_, is_awaited) ? std::optional{(*found)->id}
                                                                               : std::nullopt;
}

/// Takes all the blocks or none, so that two prompts never starve each other half admitted. False if it must stay
/// in the queue.
bool scheduler::try_admit(sequence& next) {
  choose_group(next);
  const int cached = next.kv.reuse_cached();
  const bool imports = next.what == duty::import_kv;
  next.leader = first_to_need(next, [&](const sequence& who) {
    return who.rank >= next.rank &&
           (who.restoring ? covers_most_of(next.kv, who.kv) : imports && who.what == duty::import_kv);
  });
  if (next.leader != nullptr) {
    next.kv.release();
    next.leader->followers.push_back(&next);
    return true;
  }
  if (next.blocks_to_start(running_in(next.kv.group())) > pool_.available(next.kv.group())) {
    next.kv.release();
    return false;
  }
  next.kv.allocate_missing();
  if (!next.first_planned) {
    next.cached_tokens = cached;
    next.restored.reset();
  }
  // An import gains nothing from the tiers, since its prefill worker needs the whole prompt anyway.
  if (imports)
    reserved_.push_back(next.id);
  else
    start_restore(next);
  next.admitted = true;
  admitted_.push_back(&next);
  return true;
}

/// Of the admitted sequences that pass the test, the first whose next block is that of `next`.
scheduler::sequence* scheduler::first_to_need(const sequence& next,
                                              const std::function<bool(const sequence&)>& test) const {
  const auto* hash = next.kv.next_reusable();
  const auto found = std::ranges::find_if(admitted_, [&](const sequence* who) {
    const auto* first = who->kv.next_reusable();
    return hash != nullptr && first != nullptr && *first == *hash && who->kv.group() == next.kv.group() && test(*who);
  });
  return found == admitted_.end() ? nullptr : *found;
}

void scheduler::start_restore(sequence& who) {
  // One that computes the same blocks has found nothing to restore, or nothing worth it.
  const auto computes = [&](const sequence& other) {
    return other.pending_tokens() > 0 && other.rank >= who.rank && covers_most_of(other.kv, who.kv);
  };
  const auto finish = [this, &who, before = who.kv.computed()](pb::Restored record) {
    who.restoring = false;
    who.expected_restore = 0;
    if (!who.first_planned) {
      who.cached_tokens += who.kv.computed() - before;
      who.restored = std::move(record);
    }
    release_followers(who);
  };
  who.restoring = backing_ != nullptr && !who.kv.reusable().empty() && first_to_need(who, computes) == nullptr &&
                  backing_->restore(who.kv, who.hint, finish);
  if (!who.restoring)
    who.expected_restore = 0;
}

void scheduler::release_followers(sequence& leader) {
  for (auto* follower : leader.followers)
    follower->leader = nullptr;
  waiting_.insert(waiting_.begin(), leader.followers.begin(), leader.followers.end());
  leader.followers.clear();
}

void scheduler::choose_group(sequence& next) const {
  next.kv.choose_group([&](int group) { return next.blocks_to_start(running_in(group)) - next.kv.missing_blocks(); });
}

bool scheduler::preempt_paused(int group) {
  // A sequence pauses when a step completes, so a paused one is in no step.
  const auto found =
      std::ranges::find_if(admitted_, [&](const sequence* who) { return who->paused() && who->kv.group() == group; });
  if (found == admitted_.end())
    return false;
  preempt(**found);
  return true;
}

int scheduler::blocks_to_come(int group) const {
  return pool_.available(group) + (backing_ != nullptr ? backing_->blocks_held_for_copies() : 0);
}

int scheduler::running_in(int group) const {
  return static_cast<int>(std::ranges::count_if(
      admitted_, [&](const sequence* who) { return who->kv.group() == group && who->running(); }));
}

/// Preempts the least urgent sequence, if `next` lacks room and those less urgent have enough between them.
bool scheduler::make_room_for(sequence& next, int running) {
  choose_group(next);
  const int group = next.kv.group();
  std::vector<sequence*> lesser;
  std::ranges::copy_if(admitted_, std::back_inserter(lesser), [&](const sequence* who) {
    return who->can_be_preempted() && !who->paused() && who->yields_left > 0 && who->rank < next.rank &&
           who->kv.group() == group;
  });
  const auto leaving = static_cast<int>(lesser.size());
  if (lesser.empty() || running - leaving >= limits_.max_batch)
    return false;

  next.kv.reuse_cached();
  int blocks = blocks_to_come(group);
  const bool lacks_room = running >= limits_.max_batch || next.blocks_to_start(running_in(group)) > blocks;
  absl::flat_hash_map<block_id, int> shares;
  for (const auto* who : lesser)
    for (const auto block : who->kv.blocks())
      if (pool_.holders(block) == 1 || ++shares[block] == pool_.holders(block))
        ++blocks;
  const bool helps = lacks_room && next.blocks_to_start(running_in(group) - leaving) <= blocks;
  next.kv.release();
  if (!helps)
    return false;

  auto& victim = **std::min_element(lesser.rbegin(), lesser.rend(),
                                    [](const sequence* a, const sequence* b) { return a->rank < b->rank; });
  victim.yields_left -= victim.idle ? 0 : 1;
  next.has_made_room = true;
  preempt(victim);
  return true;
}

void scheduler::preempt(sequence& victim) {
  pass_down(victim);
  victim.kv.release();
  victim.images.drop_all();
  victim.admitted = false;
  std::erase(admitted_, &victim);
  waiting_.push_front(&victim);
  ++preemptions_;
}

/// Finds a slot for the newest token of each stream, oldest stream first.
void scheduler::grow_running() {
  const auto is_short = [](const sequence* who) { return !who->paused() && who->kv.missing_blocks() > 0; };
  const auto claim = [](const sequence* who) { return std::pair{who->yields_left == 0, who->rank}; };
  for (auto next = admitted_.begin(); (next = std::find_if(next, admitted_.end(), is_short)) != admitted_.end();) {
    const int group = (*next)->kv.group();
    if (pool_.available(group) >= (*next)->kv.missing_blocks()) {
      (*next)->kv.allocate_missing();
      continue;
    }
    if (blocks_to_come(group) >= (*next)->kv.missing_blocks()) {
      ++next;  // It sits this step out.
      continue;
    }
    if (!preempt_paused(group)) {
      auto* victim = *next;  // Or the newest of those with no better claim.
      for (auto* who : admitted_)
        if (who->can_be_preempted() && who->kv.group() == group && claim(who) <= claim(victim))
          victim = who;
      preempt(*victim);
    }
    next = admitted_.begin();
  }
}

}  // namespace dynamo
