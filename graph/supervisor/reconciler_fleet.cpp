// What a planner needs beyond counts: a worker's change of node, and pools that sleep.
#include <spdlog/spdlog.h>

#include <algorithm>

#include "actors/sleeping_pool.hpp"
#include "actors/topology.hpp"
#include "graph/supervisor/reconciler.hpp"

namespace dynamo {
namespace {

/// A gateway hears of a ready replica from that replica's process, and so later than it gets the directory.
constexpr std::chrono::seconds waking_grace{1};

template <class... Args>
absl::Status refusal(fmt::format_string<Args...> format, Args&&... args) {
  return absl::FailedPreconditionError(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace

absl::Status reconciler::reassign(const std::string& from, const std::string& to) {
  if (stopping_)
    return refusal("the server is shutting down");
  if (trial_)
    return refusal("a new graph is on trial");
  for (const auto* name : {&from, &to}) {
    const auto found = nodes_.find(*name);
    if (found == nodes_.end() || !found->second.recipe || !is_worker(found->second.recipe->node().role()))
      return refusal("this host runs no worker node '{}'", *name);
  }
  if (from == to)
    return refusal("'{}' cannot give a worker to itself", from);
  auto& giver = nodes_.at(from);
  auto& taker = nodes_.at(to);
  if (const auto difference = difference_between(*giver.recipe, *taker.recipe))
    return refusal("the workers of '{}' and '{}' differ in {}", from, to, *difference);
  // The last is the newest, whose cache is coldest.
  const auto chosen = std::find_if(giver.slots.rbegin(), giver.slots.rend(), [](const slot& spot) {
    return spot.serves() && spot.obeys_signal == time_point::max();
  });
  if (giver.wanted == 0 || chosen == giver.slots.rend())
    return refusal("'{}' has no ready replica on this host", from);

  spdlog::info("{} {} is now {} {}", from, chosen->record.id(), to, chosen->record.id());
  chosen->recipe = taker.recipe;
  chosen->record.set_node(to);
  chosen->record.set_role(chosen->role());
  taker.slots.splice(taker.slots.end(), giver.slots, std::prev(chosen.base()));
  --giver.wanted;
  ++taker.wanted;
  return absl::OkStatus();
}

replica_id reconciler::planner() const {
  for (const auto& [name, each] : nodes_)
    if (each.recipe && each.recipe->node().role() == pb::PLANNER && !stopping_)
      if (const auto found = std::ranges::find_if(each.slots, &slot::serves); found != each.slots.end())
        return found->record.id();
  return 0;
}

void reconciler::note_sleep(node& owner, time_point now) {
  if (owner.wanted == 0) {
    owner.sleeps = true;
    owner.awake_at = time_point::max();
  } else if (owner.awake_at <= now) {
    owner.sleeps = false;
    owner.awake_at = time_point::max();
  } else if (owner.sleeps && std::ranges::any_of(owner.slots, &slot::serves)) {
    owner.awake_at = std::min(owner.awake_at, now + waking_grace);
  }
}

void reconciler::add_sleeping_pools(pb::Directory& directory) const {
  if (!is_planned_ || stopping_)
    return;
  for (const auto& [name, each] : nodes_)
    if (each.sleeps && each.recipe && runs_model(each.recipe->node().role()))
      *directory.add_expected() = sleeping_pool(each.recipe->node());
}

}  // namespace dynamo
