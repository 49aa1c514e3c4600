#include "actors/route_map.hpp"

#include <algorithm>
#include <utility>

#include "actors/sleeping_pool.hpp"

namespace dynamo {
namespace {

bool are_alike(const pb::Replica& a, const pb::Replica& b) {
  return a.node() == b.node() && a.role() == b.role() && a.model() == b.model() && pool_tokens(a) == pool_tokens(b) &&
         check_same_format(a.kv_format(), b.kv_format()).ok();
}

/// Edges go by name, and a reload may give a name to a node of another kind while the old one drains.
bool may_lead(pb::Role from, pb::Role to) {
  if (from == pb::GATEWAY || from == pb::STAGE)
    return to == pb::STAGE || to == pb::ROUTER;
  return from == pb::ROUTER ? is_worker(to) : from == pb::PREFILL && to == pb::DECODE;
}

bool stands(const replica_group& group, standing least) {
  if (least == standing::usable)
    return !group.usable.empty();
  if (group.sleeps)
    return least == standing::asleep;
  return group.has_ready || (least != standing::ready && (group.has_starting || group.is_expected));
}

bool has_planner(const topology& members) {
  return !members.with_role(pb::PLANNER).empty() ||
         std::ranges::count(members.proto().expected(), pb::PLANNER, &pb::Replica::role) > 0;
}

bool is_in_crash_loop(const pb::Topology& members, const std::string& node) {
  return std::ranges::any_of(members.health(),
                             [&](const pb::NodeHealth& each) { return each.node() == node && each.crash_loop(); });
}

absl::Status lacks_replica(const pb::Topology& members, const std::string& node) {
  const bool is_unlinked = std::ranges::count(members.replicas(), node, &pb::Replica::node) == 0 &&
                           std::ranges::any_of(members.expected(), [&](const pb::Replica& each) {
                             return each.node() == node && !each.host().empty() && !is_sleeping_pool(each);
                           });
  return make_error(absl::StatusCode::kUnavailable, "the node '{}' has no replica that is ready{}{}", node,
                    is_in_crash_loop(members, node) ? ", and is in a crash loop" : "",
                    is_unlinked ? "; a host lists one, but it is loading or its link has failed" : "");
}

}  // namespace

route_map::route_map(topology members) : members_{std::move(members)} {
  const auto group_of = [this](const pb::Replica& replica, bool is_expected) -> replica_group& {
    // From the back, since the replicas of a node are neighbours.
    const auto found = std::find_if(groups_.rbegin(), groups_.rend(), [&](const replica_group& group) {
      return group.is_expected == is_expected && !group.sleeps && are_alike(*group.sample, replica);
    });
    return found != groups_.rend()
               ? *found
               : groups_.emplace_back(replica_group{.sample = &replica, .is_expected = is_expected});
  };
  for (const auto& replica : members_.proto().replicas()) {
    auto& group = group_of(replica, false);
    group.has_ready |= replica.state() == pb::Replica::READY;
    if (replica.state() == pb::Replica::STARTING)
      group.has_starting = true;
    else
      group.usable.push_back(&replica);
  }
  for (const auto& replica : members_.proto().expected()) {
    if (!is_sleeping_pool(replica))
      group_of(replica, true);
    else if (has_planner(members_) && !is_in_crash_loop(members_.proto(), replica.node()))
      groups_.push_back({.sample = &replica, .sleeps = true});
  }
}

std::set<std::string> route_map::models() const {
  std::set<std::string> keys;
  for (const auto& group : groups_)
    if (is_worker(group.sample->role()))
      keys.insert(group.sample->model());
  return keys;
}

bool route_map::has_path(const pb::Replica& from, const std::string& model, standing least) const {
  std::vector<const pb::Replica*> open{&from};
  std::vector<bool> reached(groups_.size());
  while (!open.empty()) {
    const auto& last = *open.back();
    open.pop_back();
    if (last.role() == pb::DECODE)
      return true;
    for (std::size_t index = 0; index < groups_.size(); ++index) {
      if (!reached[index] && follows(last, groups_[index], model, least)) {
        reached[index] = true;
        open.push_back(groups_[index].sample);
      }
    }
  }
  return false;
}

bool route_map::follows(const pb::Replica& from, const replica_group& to, const std::string& model,
                        standing least) const {
  const auto& next = *to.sample;
  if (!stands(to, least) || (is_worker(next.role()) && next.model() != model) || !members_.has_edge(from, next) ||
      !may_lead(from.role(), next.role()))
    return false;
  const bool formats_known = from.has_kv_format() && next.has_kv_format();
  return from.role() != pb::PREFILL || !formats_known || check_same_format(from.kv_format(), next.kv_format()).ok();
}

bool route_map::is_next(const pb::Replica& from, const replica_group& to, const std::string& model,
                        standing least) const {
  return follows(from, to, model, least) && has_path(*to.sample, model, least);
}

std::vector<const pb::Replica*> route_map::next_hops(const pb::Replica& from, const std::string& model) const {
  std::vector<const pb::Replica*> hops;
  for (const auto least : {standing::ready, standing::usable}) {
    for (const auto& group : groups_)
      if (is_next(from, group, model, least))
        hops.insert(hops.end(), group.usable.begin(), group.usable.end());
    if (!hops.empty())
      break;
  }
  const auto drains = [](const pb::Replica* hop) { return hop->state() == pb::Replica::DRAINING; };
  if (!std::ranges::all_of(hops, drains))
    std::erase_if(hops, drains);
  return hops;
}

std::vector<worker_route> route_map::routes_from(const pb::Replica& router, const std::string& model) const {
  std::vector<worker_route> routes;
  for (const auto& first : groups_) {
    if (!is_next(router, first, model, standing::usable))
      continue;
    const auto first_pool = pool_tokens(*first.sample);
    if (first.sample->role() == pb::DECODE)
      routes.push_back({nullptr, &first, first_pool, first_pool});
    for (const auto& second : groups_) {
      const auto second_pool = pool_tokens(*second.sample);
      if (is_next(*first.sample, second, model, standing::usable))
        routes.push_back({&first, &second, std::min(first_pool, second_pool), second_pool});
    }
  }
  return routes;
}

bool route_map::awaits_node(const std::string& model) const {
  return std::ranges::any_of(groups_, [&](const replica_group& coming) {
    const auto stands_in = [&](const replica_group& other) {
      return other.sample->node() == coming.sample->node() && !other.usable.empty();
    };
    return is_worker(coming.sample->role()) && coming.sample->model() == model && !coming.sleeps &&
           std::ranges::none_of(groups_, stands_in);
  });
}

bool route_map::has_sleeping_pool(const std::string& model) const {
  return std::ranges::any_of(groups_, [&](const replica_group& group) {
    return group.sleeps && is_worker(group.sample->role()) && group.sample->model() == model;
  });
}

absl::Status route_map::no_path(const std::string& model) const {
  const auto is_at_fault = [&](const std::string& node) {
    return std::ranges::none_of(groups_, [&](const replica_group& group) {
      return group.sample->node() == node &&
             (group.has_ready || (is_worker(group.sample->role()) && group.sample->model() != model));
    });
  };
  const auto is_router = [&](const std::string& node) {
    return std::ranges::any_of(members_.with_role(pb::ROUTER), [&](const auto* each) { return each->node() == node; });
  };
  const auto& edges = members_.proto().edges();
  const auto has_edge = [&](const std::string& from, const std::string& to) {
    return std::ranges::any_of(edges, [&](const pb::Edge& edge) { return edge.from() == from && edge.to() == to; });
  };
  const pb::Edge* to_prefill = nullptr;
  for (const auto& edge : edges) {
    if (!is_at_fault(edge.to()))
      continue;
    // A node with no replica shows no role, but only a prefill node both follows a router and leads on.
    if (!is_router(edge.from()) || std::ranges::count(edges, edge.to(), &pb::Edge::from) == 0)
      return lacks_replica(members_.proto(), edge.to());
    const auto leads_around = [&](const pb::Edge& next) {
      return next.from() == edge.to() && has_edge(edge.from(), next.to());
    };
    if (to_prefill == nullptr && std::ranges::none_of(edges, leads_around))
      to_prefill = &edge;
  }
  return to_prefill != nullptr ? lacks_replica(members_.proto(), to_prefill->to())
                               : absl::UnavailableError("no worker is ready to serve the request");
}

}  // namespace dynamo
