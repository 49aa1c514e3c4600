#include "actors/router/router.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {
namespace {

/// Keeps the routes whose `capacity` is at least `tokens`, or else the largest.
void keep_large_enough(std::vector<worker_route>& routes, std::int64_t worker_route::* capacity, std::int64_t tokens) {
  const auto least = std::min(tokens, std::ranges::max(routes, {}, capacity).*capacity);
  std::erase_if(routes, [&](const worker_route& way) { return way.*capacity < least; });
}

}  // namespace

router::router(std::shared_ptr<node_context> context, std::unique_ptr<routing_policy> policy)
    : context_{std::move(context)}, policy_{std::move(policy)} {}

void router::on_topology() {
  const auto& members = context_->members();
  routes_ = members.routes_from(*members.find(context_->id()));
  for (auto next = bookings_.begin(); next != bookings_.end();) {
    const auto id = next->first;
    auto& held = next++->second;
    if (!members.has(held.gateway) || !members.has(held.decode)) {
      cancel(id, held);
      close(id, /*lost=*/true);
    } else if (held.prefill != 0 && !members.has(held.prefill)) {
      // If the sequence has reached its decode worker, that one carries on alone.
      unbook_prefill(held);
      held.prefill = 0;
      tell<pb::ToWorker>(*context_, held.decode, [id](auto& message) { message.set_inquire(id); });
    }
  }
  std::erase_if(loads_, [&](const auto& entry) { return !members.has(entry.first); });
  report_load();
  context_->report_ready();
}

void router::receive(pb::ToRouter& message) {
  switch (message.body_case()) {
    case pb::ToRouter::kJob:
      assign(*message.mutable_job());
      break;
    case pb::ToRouter::kCancel:
      if (const auto found = bookings_.find(message.cancel()); found != bookings_.end())
        cancel(found->first, found->second);
      break;
    case pb::ToRouter::kReleased:
      release(message.released());
      break;
    default:
      break;
  }
  report_load();
}

void router::assign(pb::Job& job) {
  if (routes_.empty()) {
    fail_job(*context_, job, context_->members().no_path());
    return;
  }
  const auto& sequence = job.sequence();
  auto fitting = routes_;
  keep_large_enough(fitting, &worker_route::max_prompt_tokens, sequence.prompt_size());
  keep_large_enough(fitting, &worker_route::max_total_tokens,
                    std::int64_t{sequence.prompt_size()} + sequence.stop().max_tokens());
  std::vector<route> candidates;
  candidates.reserve(fitting.size());
  for (const auto& way : fitting)
    candidates.push_back({view_of(way.prefill), view_of(way.decode)});
  const auto& chosen = policy_->choose(sequence, candidates, context_->now());

  const booking held{.gateway = job.gateway(),
                     .prefill = chosen.prefill.id,
                     .decode = chosen.decode.id,
                     .prompt_tokens = sequence.prompt_size() + sequence.output_size(),
                     .prefilling = chosen.prefill.id != 0};
  if (!bookings_.try_emplace(sequence.id(), held).second)
    return;
  charge(held.decode, held, +1);
  if (held.prefilling)
    charge(held.prefill, held, +1);
  job.set_router(context_->id());
  job.set_decode_worker(held.decode);
  job.mutable_sequence()->clear_text();
  tell<pb::ToWorker>(*context_, held.prefill != 0 ? held.prefill : held.decode,
                     [&](auto& message) { *message.mutable_job() = std::move(job); });
}

void router::cancel(sequence_id id, const booking& held) {
  for (const auto worker : {held.prefill, held.decode})
    tell<pb::ToWorker>(*context_, worker, [id](auto& message) { message.set_cancel(id); });
}

void router::release(const pb::Released& released) {
  for (const auto id : released.prefilled())
    if (const auto found = bookings_.find(id); found != bookings_.end())
      unbook_prefill(found->second);
  for (const auto id : released.ended())
    close(id, /*lost=*/false);
  for (const auto id : released.missing())
    close(id, /*lost=*/true);
}

void router::charge(replica_id worker, const booking& held, int sign) {
  auto& load = loads_[worker];
  load.sequences += sign;
  load.prompt_tokens += sign * held.prompt_tokens;
  if (sign > 0)
    load.last_booking = ++serial_;
}

void router::unbook_prefill(booking& held) {
  if (std::exchange(held.prefilling, false))
    charge(held.prefill, held, -1);
}

void router::close(sequence_id id, bool lost) {
  const auto entry = bookings_.extract(id);
  if (!entry)
    return;
  auto& held = entry.mapped();
  unbook_prefill(held);
  charge(held.decode, held, -1);
  if (lost)
    tell<pb::ToGateway>(*context_, held.gateway, [id](auto& message) { message.set_lost(id); });
}

worker_view router::view_of(replica_id worker) const {
  const auto found = loads_.find(worker);
  return {worker, found == loads_.end() ? booked_load{} : found->second};
}

void router::report_load() {
  if (std::exchange(reported_bookings_, bookings_.size()) == bookings_.size())
    return;
  for (const auto* gateway : context_->members().with_role(pb::GATEWAY))
    tell<pb::ToGateway>(*context_, gateway->id(), [&](auto& message) {
      message.mutable_report()->mutable_load()->set_active_requests(bookings_.size());
    });
}

}  // namespace dynamo
