#include "actors/topology.hpp"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <array>

namespace dynamo {
namespace {

template <class Predicate>
std::vector<const pb::Replica*> select(const pb::Topology& members, Predicate wanted) {
  std::vector<const pb::Replica*> result;
  for (const auto& replica : members.replicas())
    if (wanted(replica))
      result.push_back(&replica);
  return result;
}

template <class T>
absl::Status check_same(std::string_view what, const T& prefill, const T& decode) {
  if (prefill == decode)
    return absl::OkStatus();
  return make_error(absl::StatusCode::kFailedPrecondition, "prefill has {} {}, and decode has {}", what, prefill,
                    decode);
}

}  // namespace

struct topology::content {
  pb::Topology members;
  absl::flat_hash_map<replica_id, const pb::Replica*> by_id;
  std::array<std::vector<const pb::Replica*>, pb::Role_ARRAYSIZE> by_role;
};

topology::topology(pb::Topology members) {
  auto built = std::make_shared<content>();
  built->members = std::move(members);
  for (const auto& replica : built->members.replicas()) {
    built->by_id[replica.id()] = &replica;
    built->by_role.at(replica.role()).push_back(&replica);
  }
  content_ = std::move(built);
}

const pb::Topology& topology::proto() const {
  return content_->members;
}

const pb::Replica* topology::find(replica_id id) const {
  const auto found = content_->by_id.find(id);
  return found == content_->by_id.end() ? nullptr : found->second;
}

const std::vector<const pb::Replica*>& topology::with_role(pb::Role role) const {
  return content_->by_role.at(role);
}

bool topology::has_edge(const pb::Replica& from, const pb::Replica& to) const {
  return std::any_of(proto().edges().begin(), proto().edges().end(),
                     [&](const pb::Edge& edge) { return edge.from() == from.node() && edge.to() == to.node(); });
}

std::vector<const pb::Replica*> topology::after(const pb::Replica& from) const {
  return select(proto(), [&](const pb::Replica& to) { return has_edge(from, to); });
}

std::vector<const pb::Replica*> topology::next_hops(const pb::Replica& from) const {
  return select(proto(), [&](const pb::Replica& to) { return is_next_hop(from, to); });
}

std::vector<worker_route> topology::routes_from(const pb::Replica& router) const {
  const auto capacity = [](const pb::Replica* worker) {
    return std::int64_t{worker->load().total_blocks()} * worker->kv_format().block_size();
  };
  std::vector<worker_route> routes;
  for (const auto* first : next_hops(router)) {
    if (first->role() == pb::DECODE)
      routes.push_back({0, first->id(), capacity(first), capacity(first)});
    for (const auto* second : next_hops(*first))
      routes.push_back({first->id(), second->id(), std::min(capacity(first), capacity(second)), capacity(second)});
  }
  return routes;
}

absl::Status topology::no_path() const {
  for (const auto& edge : proto().edges()) {
    const auto serves = [&](const pb::Replica& each) {
      return each.node() == edge.to() && each.state() == pb::Replica::READY;
    };
    if (std::none_of(proto().replicas().begin(), proto().replicas().end(), serves))
      return make_error(absl::StatusCode::kUnavailable, "the node '{}' has no replica that is ready", edge.to());
  }
  return absl::UnavailableError("no worker is ready to serve the request");
}

bool topology::is_next_hop(const pb::Replica& from, const pb::Replica& to) const {
  if (to.state() != pb::Replica::READY || !has_edge(from, to))
    return false;
  if (from.role() == pb::PREFILL && !check_same_format(from.kv_format(), to.kv_format()).ok())
    return false;
  return to.role() == pb::DECODE || std::any_of(proto().replicas().begin(), proto().replicas().end(),
                                                [&](const pb::Replica& next) { return is_next_hop(to, next); });
}

absl::Status check_same_format(const pb::KvFormat& prefill, const pb::KvFormat& decode) {
  DYNAMO_RETURN_IF_ERROR(check_same("block_size", prefill.block_size(), decode.block_size()));
  DYNAMO_RETURN_IF_ERROR(check_same("kv_dtype", prefill.dtype(), decode.dtype()));
  DYNAMO_RETURN_IF_ERROR(check_same("the KV layout", prefill.layout(), decode.layout()));
  return check_same("the weights", prefill.weights(), decode.weights());
}

}  // namespace dynamo
