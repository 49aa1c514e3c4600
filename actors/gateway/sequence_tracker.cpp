#include "actors/gateway/sequence_tracker.hpp"

#include <algorithm>
#include <utility>

#include "transport/error.hpp"

namespace dynamo {

void sequence_tracker::submit(pb::Sequence sequence, dispatcher::observer on_update) {
  auto [entry, is_new] = sequences_.try_emplace(sequence.id());
  DYNAMO_ASSERT(is_new);
  entry->second = {.sequence = std::move(sequence), .on_update = std::move(on_update)};
  start_attempt(entry->second);
}

void sequence_tracker::cancel(sequence_id id) {
  if (const auto found = sequences_.find(id); found != sequences_.end()) {
    cancel_attempt(found->second);
    forget(found->second);
  }
}

void sequence_tracker::set_paused(sequence_id id, bool paused) {
  if (const auto found = sequences_.find(id); found != sequences_.end()) {
    found->second.paused = paused;
    top_up_credit(found->second);
  }
}

void sequence_tracker::fail_all(const absl::Status& cause) {
  for (auto next = sequences_.begin(); next != sequences_.end();) {
    auto& entry = next++->second;
    cancel_attempt(entry);
    fail(entry, cause);
  }
}

void sequence_tracker::on_update(replica_id from, pb::SequenceUpdate& update) {
  auto* entry = find_attempt(update.id());
  if (entry == nullptr) {
    // Its cancellation may have overtaken it on another path.
    if (update.finish() == pb::UNFINISHED)
      tell<pb::ToWorker>(context_, from, [&](auto& message) { message.set_cancel(update.id()); });
    return;
  }
  entry->worker = from;
  for (const auto& token : update.tokens())
    entry->sequence.add_output(token.id());
  update.set_id(entry->sequence.id());
  entry->on_update(update);
  if (update.finish() == pb::UNFINISHED)
    top_up_credit(*entry);
  else
    forget(*entry);
}

void sequence_tracker::on_lost(sequence_id attempt) {
  if (auto* entry = find_attempt(attempt))
    resume(*entry);
}

void sequence_tracker::on_topology() {
  const auto is_live = [&](replica_id id) { return context_.members().has(id); };
  for (auto next = sequences_.begin(); next != sequences_.end();) {
    // Until the first update only the router knows the workers, and it reports their loss.
    auto& entry = next++->second;
    if (entry.worker != 0 ? !is_live(entry.worker) : !std::ranges::all_of(entry.path, is_live)) {
      cancel_attempt(entry);
      resume(entry);
    }
  }
}

std::vector<replica_id> sequence_tracker::choose_path() const {
  const auto& members = context_.members();
  std::vector<replica_id> path;
  for (const auto* hop = members.find(context_.id()); hop != nullptr && hop->role() != pb::ROUTER;) {
    const auto next = members.next_hops(*hop);
    if (next.empty())
      return {};
    hop = next[paths_chosen_ % next.size()];
    path.push_back(hop->id());
  }
  return path;
}

void sequence_tracker::start_attempt(tracked& entry) {
  ++paths_chosen_;
  entry.path = choose_path();
  if (entry.path.empty()) {
    auto cause = context_.members().no_path();
    if (entry.attempts > 0)
      cause = make_error(cause.code(), "a replica has died while serving the request, and no other can take over: {}",
                         message_of(cause));
    fail(entry, cause);
    return;
  }
  ++entry.attempts;
  entry.attempt = context_.fresh_id();
  entry.worker = 0;
  entry.credit = entry.sequence.output_size() + credit_window;
  by_attempt_[entry.attempt] = &entry;

  pb::ToRouter message;
  message.mutable_path()->Assign(entry.path.begin(), entry.path.end());
  auto& job = *message.mutable_job();
  *job.mutable_sequence() = entry.sequence;
  job.mutable_sequence()->set_id(entry.attempt);
  job.set_gateway(context_.id());
  job.set_credit(entry.credit);
  pass_along(context_, std::move(message));
}

void sequence_tracker::cancel_attempt(const tracked& entry) {
  if (entry.worker != 0) {
    tell<pb::ToWorker>(context_, entry.worker, [&](auto& message) { message.set_cancel(entry.attempt); });
    return;
  }
  pb::ToRouter message;
  message.mutable_path()->Assign(entry.path.begin(), entry.path.end());
  message.set_cancel(entry.attempt);
  pass_along(context_, std::move(message));
}

void sequence_tracker::resume(tracked& entry) {
  by_attempt_.erase(entry.attempt);
  if (entry.attempts < max_attempts)
    start_attempt(entry);
  else
    fail(entry,
         make_error(absl::StatusCode::kUnavailable, "{} workers have died while serving the request", entry.attempts));
}

void sequence_tracker::top_up_credit(tracked& entry) {
  const int delivered = entry.sequence.output_size();
  if (entry.paused || entry.worker == 0 || entry.credit - delivered > credit_window / 2)
    return;
  entry.credit = delivered + credit_window;
  tell<pb::ToWorker>(context_, entry.worker, [&](auto& message) {
    message.mutable_credit()->set_id(entry.attempt);
    message.mutable_credit()->set_credit(entry.credit);
  });
}

void sequence_tracker::fail(tracked& entry, const absl::Status& cause) {
  entry.on_update(failed_update(entry.sequence.id(), cause));
  forget(entry);
}

void sequence_tracker::forget(const tracked& entry) {
  by_attempt_.erase(entry.attempt);
  sequences_.erase(entry.sequence.id());
}

sequence_tracker::tracked* sequence_tracker::find_attempt(sequence_id attempt) {
  const auto found = by_attempt_.find(attempt);
  return found == by_attempt_.end() ? nullptr : found->second;
}

}  // namespace dynamo
