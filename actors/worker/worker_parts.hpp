#pragma once

#include <chrono>
#include <map>

#include "actors/node.hpp"
#include "actors/worker/job_book.hpp"
#include "actors/worker/kv_links.hpp"
#include "actors/worker/router_feed.hpp"
#include "engine/scheduler/scheduler.hpp"

namespace dynamo {

/// What a worker lends to the ends of its KV transfers.
struct worker_parts {
  node_context& context;
  scheduler& engine;
  job_book& jobs;
  router_feed& routers;
  kv_links& links;
  std::chrono::milliseconds lease;
};

inline peer_hint peer_hint_of(const pb::Job& job, const node_context& context) {
  if (job.kv_peer() == context.id())
    return {};
  return {job.kv_peer(), static_cast<int>(job.kv_peer_blocks())};
}

/// Tells each peer which of `transfers`, a map from sequence to something with a `peer`, are still wanted.
template <class Transfers>
void send_renewals(node_context& context, const Transfers& transfers) {
  std::map<replica_id, pb::KvRenew> renewals;
  for (const auto& [id, transfer] : transfers)
    renewals[transfer.peer].add_ids(id);
  for (auto& entry : renewals)
    tell<pb::ToWorker>(context, entry.first, [&](auto& message) { message.mutable_kv_renew()->Swap(&entry.second); });
}

}  // namespace dynamo
