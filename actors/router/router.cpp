#include "actors/router/router.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "transport/error.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::milliseconds tick_period{100};
constexpr std::int64_t max_retry_after_seconds = 60;

}  // namespace

router::router(std::shared_ptr<node_context> context, pb::RouterSettings settings,
               std::unique_ptr<routing_policy> policy)
    : context_{std::move(context)},
      settings_{std::move(settings)},
      life_{*context_},
      gateways_{*context_},
      placer_{std::move(policy), [this] { return context_->now(); }} {}

void router::on_topology() {
  const auto& members = context_->members();
  const auto before = std::exchange(before_, members);
  placer_.on_topology(members, context_->id());
  encoders_.on_topology(members);
  for (auto next = bookings_.begin(); next != bookings_.end();) {
    const auto id = next->first;
    auto& held = next++->second;
    if (!members.has(held.decode)) {
      pb::Lost lost;
      lost.set_id(id);
      lost.add_workers(held.decode);
      lost.set_died(before.find(held.decode)->state() != pb::Replica::DRAINING);
      cancel(id);
      give_back(lost);
    } else if (held.prefill != 0 && !members.has(held.prefill)) {
      // If the sequence has reached its decode worker, that one carries on alone.
      held.prefill = 0;
      tell<pb::ToWorker>(*context_, held.decode, [id](auto& message) { message.set_inquire(id); });
    }
  }
  // Running sequences are the workers' to end, since they may still have a link to the gateway.
  queue_.erase_if([&](const job_queue::entry& each) { return !members.has(each.job.gateway()); });
  serve_queue();
  life_.on_topology();
  gateways_.on_topology();
  gateways_.send(load_);
  report();
}

void router::receive(pb::ToRouter& message) {
  switch (message.body_case()) {
    case pb::ToRouter::kJob:
      admit(*message.mutable_job());
      break;
    case pb::ToRouter::kCancel:
      cancel(message.cancel());
      break;
    case pb::ToRouter::kStatus:
      if (!encoders_.on_status(message.header().from(), message.status()))
        on_status(message.header().from(), message.status());
      break;
    case pb::ToRouter::kCleared:
      life_.on_cleared(message.header().from());
      break;
    case pb::ToRouter::kTraffic:
    case pb::ToRouter::BODY_NOT_SET:
      break;
  }
  report();
}

void router::admit(pb::Job& job) {
  const auto id = job.sequence().id();
  if (bookings_.contains(id))
    return;
  auto& sequence = *job.mutable_sequence();
  sequence.clear_text();
  if (!std::isfinite(sequence.hints().priority()))
    sequence.mutable_hints()->clear_priority();  // It would have no place in any order.
  if (sequence.hints().idle()) {
    admit_idle(job);
    return;
  }
  load_.set_requests(load_.requests() + 1);
  counts_changed_ = true;
  const bool may_refuse = !job.admitted();
  const auto before = queue_.size();
  if (!queue_.push(std::move(job), context_->now()))
    return;
  serve_queue();
  if (!may_refuse || queue_.size() <= std::max<std::size_t>(before, settings_.max_queue()))
    return;
  const auto& last = queue_.first_to_refuse()->job;
  const auto gateway = last.gateway();
  const auto refused = last.sequence().id();
  queue_.erase(refused);
  refuse(gateway, refused,
         fmt::format("every worker is full, and so is the queue of {} sequences (the router's max_queue){}",
                     settings_.max_queue(), refused == id ? "" : ", where a more urgent one has taken its place"));
}

/// Nobody waits for it, so it is neither queued nor tried again, and its failure is no refusal.
void router::admit_idle(pb::Job& job) {
  if (auto placed = placer_.place(job); placed.ok())
    send(std::move(job), *std::move(placed));
  else
    fail_job(*context_, job.gateway(), job.sequence().id(),
             absl::ResourceExhaustedError("no worker has room for idle work"));
}

void router::serve_queue() {
  if (queue_.size() > 0)
    queue_.serve(context_->now(),
                 [this](job_queue::entry& waiting, std::uint64_t passes) { return dispatch(waiting, passes); });
}

bool router::dispatch(job_queue::entry& waiting, std::uint64_t passes) {
  auto& job = waiting.job;
  const auto id = job.sequence().id();
  const auto now = context_->now();
  auto placed = placer_.place(job, waiting.number, passes);
  if (absl::IsResourceExhausted(placed.status()))
    return false;
  if (absl::IsUnavailable(placed.status())) {
    tell<pb::ToGateway>(*context_, job.gateway(), [id](auto& message) { message.mutable_lost()->set_id(id); });
    return true;
  }
  if (!placed.ok()) {
    fail_job(*context_, job.gateway(), id, placed.status());
    return true;
  }
  placed->routing.set_queue_depth(waiting.depth);
  placed->routing.set_queue_ms(to_milliseconds(now - waiting.arrived));
  job.mutable_sequence()->set_waited_ms(job.sequence().waited_ms() + placed->routing.queue_ms());
  send(std::move(job), *std::move(placed));
  return true;
}

void router::send(pb::Job job, placement placed) {
  const auto id = job.sequence().id();
  const auto& held = bookings_[id] = {job.gateway(), placed.prefill, placed.decode, job.sequence().hints().idle()};
  idle_bookings_ += held.idle ? 1 : 0;
  job.set_router(context_->id());
  job.set_decode_worker(held.decode);
  job.set_last_resort(placed.last_resort);
  job.set_kv_peer(placed.peer);
  job.set_kv_peer_blocks(placed.peer_blocks);
  auto& routing = *job.mutable_routing() = std::move(placed.routing);
  routing.set_router(context_->id());
  routing.set_policy(settings_.policy());
  const auto first = held.prefill != 0 ? held.prefill : held.decode;
  encoders_.assign(job, first);
  tell<pb::ToWorker>(*context_, first, [&](auto& message) { *message.mutable_job() = std::move(job); });
  tell<pb::ToGateway>(*context_, held.gateway, [&](auto& message) {
    auto& assigned = *message.mutable_assigned();
    assigned.set_id(id);
    assigned.set_prefill_worker(held.prefill);
    assigned.set_decode_worker(held.decode);
  });
}

void router::refuse(replica_id gateway, sequence_id id, std::string_view reason) {
  load_.set_refused_requests(load_.refused_requests() + 1);
  counts_changed_ = true;
  // By then all that waits now is likely to have gone.
  const std::int64_t wait = std::chrono::ceil<std::chrono::seconds>(queue_.longest_wait(context_->now())).count();
  fail_job(*context_, gateway, id,
           with_retry_after(make_error(absl::StatusCode::kResourceExhausted, "the server is overloaded: {}", reason),
                            static_cast<std::uint32_t>(std::clamp<std::int64_t>(wait, 1, max_retry_after_seconds))));
}

void router::cancel(sequence_id id) {
  const auto found = bookings_.find(id);
  if (queue_.erase(id) || found == bookings_.end())
    return;
  for (const auto worker : {found->second.prefill, found->second.decode})
    tell<pb::ToWorker>(*context_, worker, [id](auto& message) { message.set_cancel(id); });
}

void router::on_status(replica_id worker, const pb::WorkerStatus& status) {
  auto& workers = placer_.workers();
  const auto events = workers.on_status(worker, status, context_->now());
  if (events.found_gap)
    spdlog::warn("block events of worker {} are missing; asking it for a snapshot", worker);
  if (events.needs_snapshot)
    tell<pb::ToWorker>(*context_, worker, [](auto& message) { message.set_want_snapshot(true); });
  load_.set_block_events(load_.block_events() + events.stored + events.removed);
  load_.set_block_event_gaps(load_.block_event_gaps() + (events.found_gap ? 1 : 0));
  counts_changed_ |= events.stored + events.removed > 0 || events.found_gap;

  for (const auto id : status.prefilled()) {
    encoders_.release(id);
    if (const auto found = bookings_.find(id); found != bookings_.end() && found->second.prefill == worker)
      workers.release(worker, id);
    else
      workers.note_prefilled(worker, id);
  }
  for (const auto id : status.ended())
    close(id);
  for (const auto& lost : status.missing())
    give_back(lost);
  if (const auto* record = context_->members().find(worker))
    for (const auto tokens : status.output_lengths())
      placer_.note_output(record->model(), static_cast<int>(tokens));
  serve_queue();
}

void router::close(sequence_id id) {
  const auto entry = bookings_.extract(id);
  if (!entry)
    return;
  encoders_.release(id);
  idle_bookings_ -= entry.mapped().idle ? 1 : 0;
  for (const auto worker : {entry.mapped().prefill, entry.mapped().decode})
    placer_.workers().release(worker, id);
}

void router::give_back(const pb::Lost& lost) {
  if (const auto found = bookings_.find(lost.id()); found != bookings_.end())
    tell<pb::ToGateway>(*context_, found->second.gateway, [&](auto& message) { *message.mutable_lost() = lost; });
  close(lost.id());
}

void router::tick() {
  tick_due_ = false;
  const auto too_old = context_->now() - std::chrono::milliseconds{settings_.queue_timeout_ms()};
  queue_.erase_if([&](const job_queue::entry& each) {
    if (each.job.admitted() || each.arrived > too_old)
      return false;
    refuse(each.job.gateway(), each.job.sequence().id(),
           fmt::format("no worker has had room for {}ms (the router's queue_timeout)", settings_.queue_timeout_ms()));
    return true;
  });
  serve_queue();
  if (std::exchange(counts_changed_, false))
    gateways_.send(load_);
  report();
}

void router::report() {
  // The counts change with every step of every worker, so they wait for the tick.
  const auto active = bookings_.size() - idle_bookings_ + queue_.size();
  if (active != load_.active_requests() || queue_.size() != load_.queued_requests()) {
    load_.set_active_requests(active);
    load_.set_queued_requests(queue_.size());
    gateways_.send(load_);
  }
  if ((counts_changed_ || queue_.size() > 0) && !std::exchange(tick_due_, true))
    context_->post_after(tick_period, [this] { tick(); });
}

}  // namespace dynamo
