/// The scheduler's choice of who holds blocks.
#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/scheduler/scheduled_sequence.hpp"

namespace dynamo {

void scheduler::admit(time_point now) {
  while (!waiting_.empty()) {
    const auto running = static_cast<int>(std::ranges::count_if(admitted_, &sequence::running));
    sequence* next = nullptr;
    sequence* oldest = nullptr;
    for (auto* who : waiting_) {
      if (who->paused())
        continue;
      if (next == nullptr || who->rank > next->rank)
        next = who;
      if (who->has_waited_longer(oldest))
        oldest = who;
    }
    if (next == nullptr)
      return;
    const bool passes_oldest = oldest != nullptr && oldest->rank < next->rank;
    const bool is_owed = passes_oldest && admissions_.favours_oldest(now - oldest->arrived);
    if (is_owed)
      next = oldest;

    if (running < limits_.max_batch && try_admit(*next, running)) {
      std::erase(waiting_, next);
      admissions_.note_turn(passes_oldest && !is_owed);
      if (is_owed)
        next->yields_left = 0;
    } else if (!(running < limits_.max_batch && preempt_paused()) && !make_way_for(*next)) {
      return;
    }
  }
}

/// Takes all the blocks or none, so that two prompts never starve each other half admitted. False if it must stay
/// in the queue.
bool scheduler::try_admit(sequence& next, int running) {
  const int cached = next.kv.reuse_cached();
  const bool imports = next.what == duty::import_kv;
  next.leader = first_to_need(next, [&](const sequence& who) {
    return who.restoring || (imports && who.what == duty::import_kv && who.rank >= next.rank);
  });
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
    return hash != nullptr && first != nullptr && *first == *hash && test(*who);
  });
  return found == admitted_.end() ? nullptr : *found;
}

void scheduler::start_restore(sequence& who) {
  // One that computes the same block has found nothing to restore, or nothing worth it.
  const auto computes = [](const sequence& other) { return other.pending_tokens() > 0; };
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

bool scheduler::preempt_paused() {
  // A sequence pauses when a step completes, so a paused one is in no step.
  const auto found = std::ranges::find_if(admitted_, &sequence::paused);
  if (found == admitted_.end())
    return false;
  preempt(**found);
  return true;
}

/// Preempts the least urgent sequence, if those that are less urgent than `next` hold enough between them.
bool scheduler::make_way_for(const sequence& next) {
  sequence* victim = nullptr;
  int blocks = pool_.available();
  for (auto* who : admitted_) {
    if (!who->can_be_preempted() || who->paused() || who->yields_left == 0 || who->rank >= next.rank)
      continue;
    blocks += static_cast<int>(who->kv.blocks().size());
    if (victim == nullptr || who->rank <= victim->rank)
      victim = who;
  }
  if (victim == nullptr || blocks < next.kv.missing_blocks() - next.kv.cached_tokens() / limits_.block_size)
    return false;
  victim->yields_left -= victim->rank.awaited ? 1 : 0;
  preempt(*victim);
  return true;
}

void scheduler::preempt(sequence& victim) {
  pass_down(victim);
  victim.kv.release();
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
    if (pool_.available() >= (*next)->kv.missing_blocks()) {
      (*next)->kv.allocate_missing();
      continue;
    }
    if (!preempt_paused()) {
      auto* victim = *next;  // Or the newest of those with no better claim.
      for (auto* who : admitted_)
        if (who->can_be_preempted() && claim(who) <= claim(victim))
          victim = who;
      preempt(*victim);
    }
    next = admitted_.begin();
  }
}

}  // namespace dynamo
