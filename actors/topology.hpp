#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

inline bool is_worker(pb::Role role) {
  return role == pb::PREFILL || role == pb::DECODE;
}

/// Workers, which hold KV, and encoders, which do not.
inline bool runs_model(pb::Role role) {
  return is_worker(role) || role == pb::ENCODE;
}

/// Those that get whole jobs from gateways, with no router between.
inline bool takes_jobs(pb::Role role) {
  return role == pb::DIFFUSION || role == pb::EMBEDDER;
}

/// Those whose mailbox takes `ToWorker`.
inline bool has_engine(pb::Role role) {
  return runs_model(role) || takes_jobs(role);
}

inline bool is_external(pb::Engine engine) {
  return engine >= pb::VLLM;
}

/// Empty if the replica's host has no label of that name.
std::string_view label_of(const pb::Replica& replica, std::string_view name);

/// How many tokens a worker's KV pool holds.
inline std::int64_t pool_tokens(const pb::Replica& worker) {
  return std::int64_t{worker.load().total_blocks()} * worker.kv_format().block_size() /
         std::max(worker.kv_spread().data(), 1U);
}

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

private:
  struct content;
  std::shared_ptr<const content> content_;
};

/// Names the first difference that keeps two workers from exchanging KV blocks.
absl::Status check_same_format(const pb::KvFormat& prefill, const pb::KvFormat& decode);

}  // namespace dynamo
