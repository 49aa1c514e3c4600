#include "actors/gateway/sequence_tracker.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/log.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t workers_avoided = 8;
constexpr auto first_delay = 5ms;
constexpr auto longest_delay = 500ms;

/// An attempt that has lasted this long was not turned back at once, so its end begins a new run of setbacks.
constexpr auto settled_attempt = 1s;

/// Lets the sequences that died with a suspect get under way, so that they do not share its next step too.
constexpr auto suspect_delay = 100ms;

/// For a planner to hear of a request and start a replica, however short the failover_timeout is.
constexpr auto planner_patience = 60s;

absl::Status not_worth_another_attempt() {
  return absl::UnavailableError("idle work has lost its way, and is not sent again");
}

}  // namespace

sequence_tracker::sequence_tracker(node_context& context)
    : context_{context}, traffic_{context, [this](const traffic_meter::visitor& visit) {
                                    for (const auto& [id, entry] : sequences_)
                                      visit(entry.sequence, entry.times);
                                  }} {}

void sequence_tracker::configure(const pb::GatewaySettings& settings) {
  traffic_.set_slo(settings.slo());
  max_attempts_ = settings.max_attempts();
  failover_timeout_ = std::chrono::milliseconds{settings.failover_timeout_ms()};
  slo_ = settings.slo();
}

void sequence_tracker::submit(pb::Sequence sequence, dispatcher::observer on_update, bool is_first,
                              std::span<const std::shared_ptr<const std::string>> image_files) {
  auto [entry, is_new] = sequences_.try_emplace(sequence.id());
  DYNAMO_ASSERT(is_new);
  images_.add(sequence, image_files);
  const bool is_idle = sequence.hints().idle();
  // Idle work takes no turn: coming after each request, it would leave them all to every other replica.
  entry->second = {.sequence = std::move(sequence),
                   .on_update = std::move(on_update),
                   .submitted = context_.now(),
                   .serial = ++submissions_,
                   .turn = is_first && !is_idle ? ++requests_ : requests_,
                   .has_place = !is_first};
  entry->second.times = traffic_.on_arrival(entry->second.sequence);
  if (is_idle) {
    context_.post_after(idle_lifetime, [this, id = entry->first] {
      if (const auto found = sequences_.find(id); found != sequences_.end())
        drop_if_idle(found->second, absl::DeadlineExceededError("idle work has found no turn"));
    });
  }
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

void sequence_tracker::drop_idle(const std::function<bool(replica_id)>& leaves) {
  for (auto next = sequences_.begin(); next != sequences_.end();) {
    auto& entry = next++->second;
    const auto& now = entry.current;
    if (entry.sequence.hints().idle() &&
        (leaves(now.prefill) || leaves(now.decode) || std::ranges::any_of(now.path, leaves) ||
         !view_->of(entry.sequence.model()).ready))
      drop_if_idle(entry, not_worth_another_attempt());
  }
}

bool sequence_tracker::drop_if_idle(tracked& entry, const absl::Status& cause) {
  if (!entry.sequence.hints().idle())
    return false;
  cancel_attempt(entry);
  fail(entry, cause);
  return true;
}

void sequence_tracker::on_update(replica_id from, pb::SequenceUpdate& update) {
  auto* entry = find_attempt(update.id());
  if (entry == nullptr) {
    // Its cancellation may have overtaken it on another path.
    if (update.finish() == pb::UNFINISHED)
      tell<pb::ToWorker>(context_, from, [&](auto& message) { message.set_cancel(update.id()); });
    return;
  }
  if (update.finish() == pb::MOVED) {
    if (drop_if_idle(*entry, not_worth_another_attempt()))
      return;
    if (entry->current.heard && context_.members().find(from)->has_fronted())
      ++entry->new_moves;  // An external engine's KV stays where it is.
    else if (entry->current.heard)
      entry->kv_source = from;
    entry->sequence.clear_pinned_prefill_worker();
    entry->sequence.clear_pinned_decode_worker();
    end_attempt(*entry);
    start_attempt(*entry);
    return;
  }
  if (update.finish() == pb::FAILED && from != entry->current.decode)
    cancel_attempt(*entry);  // A prefill worker has failed it, and its decode worker may wait still.
  entry->current.decode = from;
  if (!std::exchange(entry->current.heard, true))
    leave_last_chances(*entry);
  if (update.has_prefill())
    traffic_.on_start(entry->sequence, entry->times, update.prefill());
  if (const auto source = std::exchange(entry->kv_source, 0); source != 0 && source != from)
    ++entry->new_moves;
  entry->setbacks = 0;
  for (const auto& token : update.tokens()) {
    entry->sequence.add_output(token.id());
    if (!token.text().empty())
      entry->sequence.mutable_output_text()->append(token.text());
  }
  deliver(*entry, update);
}

void sequence_tracker::on_assigned(const pb::Assigned& assigned) {
  auto* entry = find_attempt(assigned.id());
  if (entry == nullptr || entry->current.heard)
    return;
  const auto worker = assigned.decode_worker();
  entry->current.prefill = assigned.prefill_worker();
  entry->current.decode = worker;
  // If the link has broken since the attempt began, the worker's answer may be lost even though it is back.
  const auto died = departures_.died_since(worker, entry->current.departures_before);
  if (died || !context_.members().has(worker))
    retry(*entry, {&worker, 1}, died.value_or(false));
}

void sequence_tracker::on_lost(const pb::Lost& lost) {
  // Once the worker is heard from, the gateway's own link to it counts and not the router's.
  if (auto* entry = find_attempt(lost.id()); entry != nullptr && !entry->current.heard)
    retry(*entry, {lost.workers().data(), static_cast<std::size_t>(lost.workers_size())}, lost.died());
}

void sequence_tracker::on_image_wanted(replica_id from, const std::string& key) {
  tell<pb::ToWorker>(context_, from, [&](auto& message) {
    message.mutable_image_file()->set_key(key);
    if (const auto* file = images_.find(key))
      message.mutable_image_file()->set_content(*file);
  });
}

void sequence_tracker::on_topology(std::shared_ptr<const service_view> view) {
  const auto before = std::exchange(view_, std::move(view));
  const auto is_live = [&](replica_id id) { return context_.members().has(id); };
  departures_.record(before->members(), context_.members());
  traffic_.on_topology();

  std::vector<tracked*> affected;
  for (auto& [id, entry] : sequences_) {
    const auto& now = entry.current;
    if (entry.held || (now.decode != 0 && !is_live(now.decode)) ||
        (!now.heard && !std::ranges::all_of(now.path, is_live)))
      affected.push_back(&entry);
  }
  // Suspects are named first, and then all go on in the order in which they came.
  std::ranges::sort(affected, {}, [](const tracked* entry) { return std::pair{entry->current.heard, entry->serial}; });
  for (auto* entry : affected) {
    if (std::exchange(entry->held, false))
      start_after(*entry, entry->suspect ? suspect_delay : 0ms);
    else
      recover(*entry, before->members());
  }
}

void sequence_tracker::recover(tracked& entry, const topology& before) {
  const auto& run = entry.current;
  std::vector<replica_id> holders{run.decode};
  if (run.decode == 0)  // A stage runs code that a prompt may be the death of too.
    std::ranges::copy_if(run.path, std::back_inserter(holders), [&](replica_id hop) {
      const auto* record = before.find(hop);
      return record != nullptr && record->role() == pb::STAGE;
    });
  for (const auto holder : holders) {
    if (const auto died = departures_.died_since(holder, run.departures_before)) {
      retry(entry, {&holder, 1}, *died);
      return;
    }
  }
  retry(entry, {}, /*died=*/false);
}

void sequence_tracker::on_first_report(const pb::Replica& sender) {
  const auto id = sender.id();
  if (!is_worker(sender.role())) {
    on_doubt(id);
    return;
  }
  if (!departures_.died_since(id, 0))
    return;
  departures_.add(id, /*died=*/false);  // For assignments that are still on their way.
  for (auto each = sequences_.begin(); each != sequences_.end();)
    if (auto& entry = each++->second; entry.current.decode == id && !entry.current.heard)
      retry(entry, {}, /*died=*/false);
}

void sequence_tracker::on_doubt(replica_id hop) {
  for (auto each = sequences_.begin(); each != sequences_.end();) {
    auto& entry = each++->second;
    const auto& path = entry.current.path;
    if (entry.current.decode == 0 && !path.empty() && std::find(path.begin() + 1, path.end(), hop) != path.end())
      retry(entry, {}, /*died=*/false);
  }
}

std::set<replica_id> sequence_tracker::needed(std::span<const pb::Replica* const> draining) const {
  std::set<replica_id> result;
  std::set<std::string> stranded;   // Models that have sequences and no ready path.
  std::set<std::string> unencoded;  // Those that have images to encode and no ready encoder.
  for (const auto& [id, entry] : sequences_) {
    const auto& now = entry.current;
    result.insert({now.decode, entry.kv_source});
    if (!now.heard) {
      result.insert(now.path.begin(), now.path.end());
      result.insert(now.prefill);
      if (!entry.sequence.images().empty())
        unencoded.insert(entry.sequence.model());
    }
    if (!view_->of(entry.sequence.model()).ready)
      stranded.insert(entry.sequence.model());
  }
  for (const auto* encoder : context_.members().with_role(pb::ENCODE))
    if (encoder->state() == pb::Replica::READY)
      unencoded.erase(encoder->model());
  for (const auto* replica : draining)
    if ((runs_model(replica->role()) ? stranded.contains(replica->model()) : !stranded.empty()) ||
        (replica->role() == pb::ENCODE && unencoded.contains(replica->model())))
      result.insert(replica->id());
  return result;
}

void sequence_tracker::start_attempt(tracked& entry) {
  ++entry.timer;
  auto& sequence = entry.sequence;
  auto path = view_->choose_path(sequence.model(), entry.turn++);
  if ((path.empty() || !view_->of(sequence.model()).ready) && drop_if_idle(entry, not_worth_another_attempt()))
    return;
  entry.held = path.empty();
  if (entry.held) {
    hold(entry);
    return;
  }
  // A stream matters more than the wish for a worker that has gone.
  const auto has_gone = [this](replica_id worker) { return worker != 0 && !context_.members().has(worker); };
  if (has_gone(sequence.pinned_prefill_worker()) || has_gone(sequence.pinned_decode_worker())) {
    sequence.clear_pinned_prefill_worker();
    sequence.clear_pinned_decode_worker();
  }
  entry.current = {.id = context_.fresh_id(),
                   .started = context_.now(),
                   .departures_before = departures_.position(),
                   .path = std::move(path)};
  // Even a paused sequence gets a token, by which its worker becomes known.
  entry.credit = std::max(entry.credit, sequence.output_size() + (entry.paused ? 1 : credit_window));
  by_attempt_[entry.current.id] = &entry;

  pb::ToRouter message;
  message.mutable_path()->Assign(entry.current.path.begin(), entry.current.path.end());
  auto& job = *message.mutable_job();
  *job.mutable_sequence() = sequence;
  job.mutable_sequence()->set_id(entry.current.id);
  *job.mutable_sequence()->mutable_slo() = slo_;
  job.mutable_sequence()->set_waited_ms(to_milliseconds(context_.now() - entry.submitted));
  job.set_gateway(context_.id());
  job.set_credit(entry.credit);
  job.mutable_avoid()->Assign(entry.avoid.begin(), entry.avoid.end());
  job.set_kv_source(entry.kv_source);
  job.set_admitted(entry.has_place);
  job.set_resumed(entry.resumed);
  pass_along(context_, std::move(message));
}

void sequence_tracker::hold(tracked& entry) {
  traffic_.on_held(entry.sequence);
  const auto known = view_->of(entry.sequence.model());
  if (known.wakes) {
    entry.setbacks = 0;  // The start ends within its own timeout, and with a new topology either way.
    return;
  }
  if (entry.setbacks == 0) {
    entry.setbacks = 1;
    entry.first_setback = context_.now();
  }
  const auto left = entry.first_setback + failover_timeout_ + (known.sleeps ? planner_patience : 0s) - context_.now();
  if (known.may_come && left > 0ms)
    start_after(entry, left);  // A new topology cuts the wait short.
  else
    give_up(entry, left <= 0ms);
}

void sequence_tracker::give_up(tracked& entry, bool timed_out) {
  const auto& model = entry.sequence.model();
  const auto known = view_->of(model);
  auto cause = known.ready && known.complete ? "the gateway, the router and the workers cannot all reach one another"
                                             : message_of(view_->no_path(model));
  if (known.sleeps)
    cause += ", and the planner has not started one; its log says why";
  else if (timed_out)
    cause += fmt::format(", after {}ms (the gateway's failover_timeout)", failover_timeout_.count());
  if (entry.resumed)
    cause = "a replica has died while serving the request, and no other can take over: " + cause;
  fail(entry, absl::UnavailableError(cause));
}

void sequence_tracker::start_after(tracked& entry, time_point::duration delay) {
  if (delay == 0ms) {
    start_attempt(entry);
    return;
  }
  context_.post_after(delay, [this, id = entry.sequence.id(), timer = ++entry.timer] {
    if (const auto found = sequences_.find(id); found != sequences_.end() && found->second.timer == timer)
      start_attempt(found->second);
  });
}

void sequence_tracker::cancel_attempt(const tracked& entry) {
  const auto& now = entry.current;
  if (now.id == 0)
    return;
  if (!now.heard) {
    pb::ToRouter message;
    message.mutable_path()->Assign(now.path.begin(), now.path.end());
    message.set_cancel(now.id);
    pass_along(context_, std::move(message));
  }
  // The router may have left, or given the sequence up.
  tell<pb::ToWorker>(context_, now.decode, [&](auto& message) { message.set_cancel(now.id); });
}

void sequence_tracker::end_attempt(tracked& entry) {
  // One that has been given a worker has had its turn in the queue.
  entry.resumed = entry.resumed || entry.current.decode != 0 || entry.kv_source != 0;
  entry.has_place = true;  // The other choices of its request may be running.
  by_attempt_.erase(entry.current.id);
  entry.current = {};
}

void sequence_tracker::retry(tracked& entry, std::span<const replica_id> avoid, bool died) {
  if (drop_if_idle(entry, not_worth_another_attempt()))
    return;
  const auto now = context_.now();
  const bool was_heard = entry.current.heard;
  if (entry.setbacks == 0 || now - entry.current.started > settled_attempt) {
    entry.setbacks = 0;
    entry.first_setback = now;
  }
  const int earlier_setbacks = entry.setbacks++;
  if (!avoid.empty() && (died || was_heard)) {
    ++entry.new_failovers;
    log_event(spdlog::level::warn, "resuming a sequence whose worker has gone",
              {{"request_id", entry.sequence.request_id()},
               {"worker_id", avoid.front()},
               {"tokens", entry.sequence.output_size()}});
  }
  cancel_attempt(entry);
  end_attempt(entry);
  entry.avoid.insert(entry.avoid.begin(), avoid.begin(), avoid.end());
  entry.avoid.resize(std::min(entry.avoid.size(), workers_avoided));
  if (earlier_setbacks > 0)
    entry.kv_source = 0;  // It may be what cannot be reached.

  died = died && !avoid.empty();
  entry.suspect = died && !was_heard;
  if (died && departures_.blames(avoid.front(), entry.suspect))
    entry.deaths.insert(avoid.front());

  if (entry.deaths.size() >= max_attempts_)
    fail(entry, make_error(absl::StatusCode::kUnavailable,
                           "{} workers have died while serving the request (the gateway's max_attempts)",
                           entry.deaths.size()));
  else if (now - entry.first_setback > failover_timeout_)
    give_up(entry, /*timed_out=*/true);
  else if (entry.suspect && entry.deaths.size() + 1 == max_attempts_)
    await_last_chance(entry);
  else if (entry.suspect)
    start_after(entry, suspect_delay);
  else
    start_after(entry, earlier_setbacks == 0
                           ? 0ms
                           : std::min(first_delay * earlier_setbacks * earlier_setbacks, longest_delay));
}

void sequence_tracker::await_last_chance(tracked& entry) {
  if (std::ranges::find(last_chances_, &entry) == last_chances_.end())
    last_chances_.push_back(&entry);
  if (last_chances_.front() == &entry)
    start_after(entry, suspect_delay);
}

void sequence_tracker::leave_last_chances(const tracked& entry) {
  const bool had_turn = !last_chances_.empty() && last_chances_.front() == &entry;
  std::erase(last_chances_, &entry);
  if (had_turn && !last_chances_.empty())
    start_after(*last_chances_.front(), first_delay);
}

void sequence_tracker::top_up_credit(tracked& entry) {
  const auto& now = entry.current;
  const int delivered = entry.sequence.output_size();
  if (entry.paused || !now.heard || entry.credit - delivered > credit_window / 2)
    return;
  entry.credit = delivered + credit_window;
  tell<pb::ToWorker>(context_, now.decode, [&](auto& message) {
    message.mutable_credit()->set_id(now.id);
    message.mutable_credit()->set_credit(entry.credit);
  });
}

void sequence_tracker::deliver(tracked& entry, pb::SequenceUpdate& update) {
  update.set_id(entry.sequence.id());
  update.set_failovers(std::exchange(entry.new_failovers, 0));
  update.set_moves(std::exchange(entry.new_moves, 0));
  entry.on_update(update);
  if (update.finish() == pb::UNFINISHED)
    top_up_credit(entry);
  else
    forget(entry);
}

void sequence_tracker::fail(tracked& entry, const absl::Status& cause) {
  auto update = failed_update(entry.sequence.id(), cause);
  deliver(entry, update);
}

void sequence_tracker::forget(const tracked& entry) {
  traffic_.on_end(entry.sequence, entry.times, entry.current.decode);
  leave_last_chances(entry);
  images_.remove(entry.sequence);
  by_attempt_.erase(entry.current.id);
  sequences_.erase(entry.sequence.id());
}

sequence_tracker::tracked* sequence_tracker::find_attempt(sequence_id id) {
  const auto found = by_attempt_.find(id);
  return found == by_attempt_.end() ? nullptr : found->second;
}

}  // namespace dynamo
