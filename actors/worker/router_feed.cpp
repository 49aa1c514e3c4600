#include "actors/worker/router_feed.hpp"

#include <algorithm>
#include <utility>

#include "actors/worker_status.hpp"

namespace dynamo {
namespace {

constexpr double transfers_remembered = 32;

/// So that a slow transfer does not keep the router from ever trying another.
constexpr std::chrono::seconds transfer_memory{30};

/// So that the fixed delay of a few small transfers is not taken for their rate.
constexpr double least_tokens = 256;

}  // namespace

void router_feed::on_topology() {
  const auto& members = context_.members();
  std::erase_if(wants_snapshot_, [&](const auto& entry) { return !members.has(entry.first); });
  for (const auto* router : members.with_role(pb::ROUTER))
    wants_snapshot_.try_emplace(router->id(), true);
}

void router_feed::on_snapshot_wanted(replica_id router) {
  if (const auto found = wants_snapshot_.find(router); found != wants_snapshot_.end())
    found->second = true;
}

void router_feed::add_step(const step_work& work, time_point::duration took) {
  steps_.add(work, to_milliseconds(took) / 1000);
}

void router_feed::add_transfer(int tokens, time_point::duration took) {
  const auto now = context_.now();
  const double kept = now - std::exchange(last_transfer_, now) < transfer_memory ? 1 - 1 / transfers_remembered : 0;
  transfer_seconds_ = transfer_seconds_ * kept + to_milliseconds(took) / 1000;
  transfer_tokens_ = transfer_tokens_ * kept + tokens;
}

void router_feed::flush(const backlog& on_hand, std::map<replica_id, pb::WorkerStatus> statuses) {
  const auto changes = pool_.take_changes();
  const std::tuple summary{on_hand.sequences, on_hand.blocks, on_hand.work.prompt_tokens};
  const bool changed = std::exchange(reported_, summary) != summary || !changes.empty();
  event_number_ += changes.empty() ? 0 : 1;

  for (auto& [router, wants_snapshot] : wants_snapshot_) {
    if (!changed && !wants_snapshot && !statuses.contains(router))
      continue;
    pb::ToRouter message;
    auto& status = *message.mutable_status() = std::move(statuses[router]);
    describe(on_hand, status);
    auto& blocks = *status.mutable_blocks();
    blocks.set_number(event_number_);
    blocks.set_snapshot(std::exchange(wants_snapshot, false));
    if (blocks.snapshot())
      *blocks.add_events() = to_proto(block_run{.stored = true, .hashes = pool_.contents()});
    else
      for (const auto& run : changes)
        *blocks.add_events() = to_proto(run);
    context_.send(router, std::move(message));
  }
}

void router_feed::describe(const backlog& on_hand, pb::WorkerStatus& status) const {
  *status.mutable_backlog() = to_proto(on_hand);
  status.mutable_backlog()->set_free_blocks(pool_.free());
  auto& costs = *status.mutable_costs() = to_proto(steps_.costs());
  costs.set_has_prompts(steps_.has_seen_prompt());
  costs.set_has_steps(steps_.has_seen_step());
  if (context_.now() - last_transfer_ < transfer_memory)
    costs.set_transfer_token(transfer_seconds_ / std::max(transfer_tokens_, least_tokens));
}

}  // namespace dynamo
