#include "actors/router/router.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {
namespace {

std::int64_t capacity_tokens(const pb::Replica& worker) {
  return std::int64_t{worker.load().total_blocks()} * worker.kv_format().block_size();
}

}  // namespace

router::router(std::shared_ptr<node_context> context, std::unique_ptr<routing_policy> policy)
    : context_{std::move(context)}, policy_{std::move(policy)} {}

void router::on_topology() {
  const auto& members = context_->members();
  routes_.clear();
  for (const auto* first : members.next_hops(*members.find(context_->id()))) {
    if (first->role() == pb::DECODE)
      routes_.push_back({0, first->id(), capacity_tokens(*first)});
    for (const auto* second : members.next_hops(*first))
      routes_.push_back({first->id(), second->id(), std::min(capacity_tokens(*first), capacity_tokens(*second))});
  }

  std::erase_if(bookings_, [&](const auto& entry) {
    const auto& [id, held] = entry;
    if (members.has(held.gateway) && members.has(held.decode) && (held.prefill == 0 || members.has(held.prefill)))
      return false;
    cancel(id, held);
    unbook(held);
    tell<pb::ToGateway>(*context_, held.gateway, [&](auto& message) { message.set_lost(entry.first); });
    return true;
  });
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
    case pb::ToRouter::BODY_NOT_SET:
      break;
  }
  report_load();
}

void router::assign(pb::Job& job) {
  if (routes_.empty()) {
    fail_job(*context_, job, absl::UnavailableError("no worker is ready to serve the request"));
    return;
  }
  const auto& sequence = job.sequence();
  const int length = sequence.prompt_size() + sequence.output_size();
  // If no pool is large enough, the largest gets the sequence and says so.
  const auto largest = std::ranges::max(routes_, {}, &possible_route::capacity_tokens).capacity_tokens;
  std::vector<route> candidates;
  for (const auto& way : routes_)
    if (way.capacity_tokens >= std::min<std::int64_t>(length, largest))
      candidates.push_back({view_of(way.prefill), view_of(way.decode)});
  const auto& chosen = policy_->choose(sequence, candidates, context_->now());

  const booking held{job.gateway(), chosen.prefill.id, chosen.decode.id, length};
  if (!bookings_.try_emplace(sequence.id(), held).second)
    return;
  charge(held.decode, held, +1);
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
      charge(std::exchange(found->second.prefill, 0), found->second, -1);
  for (const auto id : released.ended())
    if (const auto entry = bookings_.extract(id))
      unbook(entry.mapped());
}

void router::charge(replica_id worker, const booking& held, int sign) {
  if (worker == 0)
    return;
  auto& load = loads_[worker];
  load.sequences += sign;
  load.prompt_tokens += sign * held.prompt_tokens;
  if (sign > 0)
    load.last_booking = ++serial_;
}

void router::unbook(const booking& held) {
  charge(held.prefill, held, -1);
  charge(held.decode, held, -1);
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
