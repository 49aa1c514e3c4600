#include "actors/worker/router_feed.hpp"

#include <optional>
#include <utility>

#include "actors/worker_status.hpp"

namespace dynamo {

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

void router_feed::flush(const backlog& on_hand, std::map<replica_id, pb::WorkerStatus> statuses) {
  tell_planners(on_hand);
  const auto changes = take_changes();
  // A quarter of a stream's way to its expected end is news.
  const std::tuple summary{on_hand.sequences, on_hand.blocks, on_hand.work.prompt_tokens,
                           static_cast<int>(on_hand.leaving * 4)};
  const bool changed = std::exchange(reported_, summary) != summary || !changes.events().empty();

  std::optional<pb::WorkerStatus> common;
  for (auto& [router, wants_snapshot] : wants_snapshot_) {
    if (!changed && !wants_snapshot && !statuses.contains(router))
      continue;
    if (!common)
      common = describe(on_hand);
    pb::ToRouter message;
    auto& status = *message.mutable_status() = std::move(statuses[router]);
    status.MergeFrom(*common);
    *status.mutable_blocks() = std::exchange(wants_snapshot, false) ? snapshot() : changes;
    context_.send(router, std::move(message));
  }
}

/// Once a second, and when the work ends, since no step follows that.
void router_feed::tell_planners(const backlog& on_hand) {
  const auto& planners = context_.members().with_role(pb::PLANNER);
  const bool has_work = on_hand.sequences > 0;
  if (planners.empty() || (context_.now() < planners_due_ && (has_work || !planners_saw_work_)))
    return;
  planners_due_ = context_.now() + std::chrono::seconds{1};
  planners_saw_work_ = has_work;
  for (const auto* planner : planners)
    tell<pb::ToRouter>(context_, planner->id(), [&](auto& message) { *message.mutable_status() = describe(on_hand); });
}

pb::BlockEvents router_feed::take_changes() {
  pb::BlockEvents batch;
  cache_.take_changes(batch);
  event_number_ += batch.events().empty() ? 0 : 1;
  batch.set_number(event_number_);
  return batch;
}

pb::BlockEvents router_feed::snapshot() const {
  pb::BlockEvents batch;
  batch.set_number(event_number_);
  batch.set_snapshot(true);
  cache_.list_blocks(batch);
  return batch;
}

pb::WorkerStatus router_feed::describe(const backlog& on_hand) const {
  pb::WorkerStatus status;
  *status.mutable_backlog() = to_proto(on_hand);
  auto& costs = *status.mutable_costs() = to_proto(steps_.costs());
  costs.set_has_prompts(steps_.has_seen_prompt());
  costs.set_has_steps(steps_.has_seen_step());
  costs.set_transfer_token(imports_.seconds_per_unit(context_.now()));
  cache_.describe(status);
  return status;
}

}  // namespace dynamo
