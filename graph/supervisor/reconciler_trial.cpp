// How a graph takes the place of the one before.
#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "actors/topology.hpp"
#include "graph/supervisor/reconciler.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

const std::string& node_name(const node_plan& planned) {
  return planned.recipe.node().name();
}

}  // namespace

absl::Status reconciler::begin_trial(host_plan plan) {
  if (stopping_)
    return absl::UnavailableError("the server is shutting down");
  DYNAMO_ASSERT(!trial_);
  for (const auto& planned : plan.nodes) {
    const auto found = nodes_.find(node_name(planned));
    // Edges go by name, so old and new replicas would each get the other's.
    if (found != nodes_.end() && found->second.recipe &&
        found->second.recipe->node().role() != planned.recipe.node().role())
      return invalid("the node '{}' cannot change its kind while it runs; give the new one another name",
                     node_name(planned));
  }
  const bool first = nodes_.empty();
  for (const auto& planned : plan.nodes) {
    auto& owner = nodes_[node_name(planned)];
    if (owner.recipe && same_recipe(*owner.recipe, planned.recipe))
      continue;
    if (first) {
      owner.in_graph = true;
      owner.wanted = owner.planned = planned.replicas;
    }
    const auto count = owner.in_graph && owner.planned == planned.replicas ? owner.wanted : planned.replicas;
    // A pool that is at zero is tried too if it may be woken, since by then the old graph is gone.
    const auto tried =
        (plan.is_planned || is_planned_) && runs_model(planned.recipe.node().role()) ? 1U : std::min(count, 1U);
    const bool has_urls = !planned.recipe.node().worker().external().urls().empty();
    const auto some = owner.recipe ? tried : count;
    owner.slots.insert(owner.slots.end(), has_urls && some > 0 ? replica_limit(planned.recipe.node()) : some,
                       {.recipe = std::make_shared<pb::Launch>(planned.recipe), .rank = standing::on_trial});
  }
  gpus_ = std::max(gpus_, plan.gpus);
  shares_numa_node_ = plan.shares_numa_node;
  trial_ = std::move(plan);
  outcome_.reset();
  share_trial_cores(first);
  return absl::OkStatus();
}

void reconciler::share_trial_cores(bool first) {
  std::vector<slot*> workers;
  std::vector<int> wanted_threads;
  std::size_t planned_workers = 0;
  for (const auto& planned : trial_->nodes) {
    if (!takes_cores(planned.recipe.node()))
      continue;
    planned_workers += planned.replicas;
    for (auto& spot : nodes_[node_name(planned)].slots) {
      if (spot.rank == standing::on_trial) {
        workers.push_back(&spot);
        wanted_threads.push_back(static_cast<int>(planned.recipe.node().worker().threads()) *
                                 local_ranks(planned.recipe.node()));
      }
    }
  }
  const auto shares = share_cores(cores_, wanted_threads);
  for (std::size_t i = 0; i < workers.size(); ++i)
    workers[i]->cpu = first ? shares[i] : late_share(workers[i]->recipe->node(), planned_workers);
}

std::vector<replica_id> reconciler::on_trial() const {
  std::vector<replica_id> ids;
  for (const auto& [name, each] : nodes_)
    for (const auto& spot : each.slots)
      if (spot.rank == standing::on_trial && spot.stage == phase::ready)
        ids.push_back(spot.record.id());
  return ids;
}

void reconciler::judge_trial() {
  if (!trial_ || outcome_)
    return;
  bool has_passed = true;
  for (const auto& [name, each] : nodes_) {
    auto tried = each.slots | std::views::filter([](const slot& spot) { return spot.rank == standing::on_trial; });
    const auto is_ready = [](const slot& spot) { return spot.stage == phase::ready; };
    // A server that is down may be loading. One that is wrong will stay so.
    const auto is_wrong = [](const slot& spot) { return absl::IsFailedPrecondition(from_proto(spot.record.search())); };
    if (tried.empty())
      continue;
    if (std::ranges::all_of(tried, is_wrong))
      return fail_trial(make_error(absl::StatusCode::kFailedPrecondition, "{} cannot start: {}", name,
                                   tried.front().record.search().message()));
    has_passed = has_passed && std::ranges::any_of(tried, is_ready) &&
                 std::ranges::all_of(tried, [&](const slot& spot) { return is_ready(spot) || spot.is_searching(); });
  }
  if (has_passed)
    outcome_ = absl::OkStatus();
}

void reconciler::fail_trial(absl::Status cause) {
  for (auto& [name, each] : nodes_)
    for (auto& spot : each.slots)
      if (spot.rank == standing::on_trial)
        retire(spot, {});
  trial_.reset();
  outcome_ = std::move(cause);
}

void reconciler::commit() {
  DYNAMO_ASSERT(trial_ && outcome_ && outcome_->ok());
  for (auto& [name, each] : nodes_) {
    const auto planned = std::ranges::find(trial_->nodes, name, node_name);
    const bool stays = planned != trial_->nodes.end();
    each.changed = stays && !(each.recipe && same_recipe(*each.recipe, planned->recipe));
    if (stays) {
      const bool has_no_waker = each.wanted == 0 && is_planned_ && !trial_->is_planned;
      if (!each.in_graph || each.planned != planned->replicas || has_no_waker)
        each.wanted = each.planned = planned->replicas;
      each.wanted = std::min(each.wanted, replica_limit(planned->recipe.node()));
      if (each.changed)
        each.recipe = std::make_shared<pb::Launch>(planned->recipe);
      each.old_edges.clear();
    } else if (std::exchange(each.recipe, nullptr)) {
      each.wanted = 0;
      for (const auto& edge : edges_)
        if (edge.from() == name || edge.to() == name)
          each.old_edges.push_back(edge);
    }
    each.in_graph = stays;
    for (auto& spot : each.slots) {
      if (spot.rank == standing::on_trial) {
        spot.rank = standing::current;
        spot.recipe = each.recipe;
      } else if (spot.rank == standing::current && spot.recipe != each.recipe) {
        spot.rank = standing::outgoing;
      }
    }
  }
  edges_ = std::move(trial_->edges);
  is_planned_ = trial_->is_planned;
  trial_.reset();
}

void reconciler::add_edges(pb::Directory& directory) const {
  std::set<std::pair<std::string_view, std::string_view>> listed;
  const auto add = [&](const pb::Edge& edge) {
    if (listed.emplace(edge.from(), edge.to()).second)
      *directory.add_edges() = edge;
  };
  std::ranges::for_each(edges_, add);
  for (const auto& [name, each] : nodes_)
    if (!each.slots.empty())
      std::ranges::for_each(each.old_edges, add);
  if (!trial_)
    return;
  // A trial gets the edges of its new nodes, and those that prefill workers greet along. Any other would carry
  // requests.
  const auto is_new = [this](const std::string& name) {
    return std::ranges::none_of(edges_, [&](const pb::Edge& edge) { return edge.from() == name || edge.to() == name; });
  };
  for (const auto& edge : trial_->edges) {
    const auto from = std::ranges::find(trial_->nodes, edge.from(), node_name);
    if (is_new(edge.from()) || is_new(edge.to()) ||
        (from != trial_->nodes.end() && from->recipe.node().role() == pb::PREFILL))
      add(edge);
  }
}

}  // namespace dynamo
