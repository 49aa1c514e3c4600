#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

inline bool is_worker(pb::Role role) {
  return role == pb::PREFILL || role == pb::DECODE;
}

/// One way from a router through the workers.
struct worker_route {
  replica_id prefill = 0;  ///< 0 if the decode worker computes the prompt itself.
  replica_id decode = 0;
  std::int64_t max_prompt_tokens = 0;  ///< What the smaller KV pool holds.
  std::int64_t max_total_tokens = 0;   ///< What the decode worker's holds.
};

/// Answers questions about the live replicas. It never changes, so copies share their content, and pointers last as
/// long as any copy does.
class topology {
public:
  topology() : topology{pb::Topology{}} {}
  explicit topology(pb::Topology members);

  const pb::Topology& proto() const;

  const pb::Replica* find(replica_id id) const;
  bool has(replica_id id) const { return find(id) != nullptr; }
  const std::vector<const pb::Replica*>& with_role(pb::Role role) const;

  bool has_edge(const pb::Replica& from, const pb::Replica& to) const;

  /// The replicas that an edge leads to from `from`, in any state.
  std::vector<const pb::Replica*> after(const pb::Replica& from) const;

  /// Those of them that can take a request now: they are ready, they can exchange KV with `from` if it is a prefill
  /// worker, and they have such a successor themselves unless they decode.
  std::vector<const pb::Replica*> next_hops(const pb::Replica& from) const;

  std::vector<worker_route> routes_from(const pb::Replica& router) const;

  /// Why a request has no way through the graph.
  absl::Status no_path() const;

private:
  bool is_next_hop(const pb::Replica& from, const pb::Replica& to) const;

  struct content;
  std::shared_ptr<const content> content_;
};

/// Names the first difference that keeps two workers from exchanging KV blocks.
absl::Status check_same_format(const pb::KvFormat& prefill, const pb::KvFormat& decode);

}  // namespace dynamo
