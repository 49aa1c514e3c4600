#include "actors/topology.hpp"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <array>

namespace dynamo {
namespace {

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
  std::vector<const pb::Replica*> result;
  for (const auto& to : proto().replicas())
    if (has_edge(from, to))
      result.push_back(&to);
  return result;
}

std::string_view label_of(const pb::Replica& replica, std::string_view name) {
  const auto found = std::ranges::find(replica.labels(), name, &pb::Label::name);
  return found == replica.labels().end() ? std::string_view{} : found->value();
}

absl::Status check_same_format(const pb::KvFormat& prefill, const pb::KvFormat& decode) {
  DYNAMO_RETURN_IF_ERROR(check_same("block_size", prefill.block_size(), decode.block_size()));
  DYNAMO_RETURN_IF_ERROR(check_same("kv_dtype", prefill.dtype(), decode.dtype()));
  DYNAMO_RETURN_IF_ERROR(check_same("the KV layout", prefill.layout(), decode.layout()));
  return check_same("the weights", prefill.weights(), decode.weights());
}

}  // namespace dynamo
