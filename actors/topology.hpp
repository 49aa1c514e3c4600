#pragma once

#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// Answers questions about the live replicas. Pointers last as long as this object is not assigned to.
class topology {
public:
  topology() = default;
  explicit topology(pb::Topology members) : members_{std::move(members)} {}

  const pb::Topology& proto() const { return members_; }

  const pb::Replica* find(replica_id id) const;
  bool has(replica_id id) const { return find(id) != nullptr; }
  std::vector<const pb::Replica*> with_role(pb::Role role) const;

  bool has_edge(const pb::Replica& from, const pb::Replica& to) const;

  /// The replicas that an edge leads to from `from`, in any state.
  std::vector<const pb::Replica*> after(const pb::Replica& from) const;

  /// Those of them that can take a request now: they are ready, they can exchange KV with `from` if it is a prefill
  /// worker, and they have such a successor themselves unless they decode.
  std::vector<const pb::Replica*> next_hops(const pb::Replica& from) const;

private:
  bool is_next_hop(const pb::Replica& from, const pb::Replica& to) const;

  pb::Topology members_;
};

/// Names the first difference that keeps two workers from exchanging KV blocks.
absl::Status check_same_format(const pb::KvFormat& prefill, const pb::KvFormat& decode);

}  // namespace dynamo
