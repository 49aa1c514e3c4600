#pragma once

#include <chrono>
#include <functional>
#include <map>

#include "actors/node.hpp"
#include "actors/worker/job_book.hpp"
#include "actors/worker/router_feed.hpp"
#include "engine/scheduler/scheduler.hpp"
#include "transport/bulk.hpp"

namespace dynamo {

/// What a worker lends to its two ends of KV transfers.
struct worker_parts {
  node_context& context;
  scheduler& engine;
  job_book& jobs;
  router_feed& routers;
  bulk_transport& transport;
  pb::KvHello pool;  ///< This worker's own format and memory.
  std::chrono::milliseconds lease;
  /// Runs a task on the actor, from any thread, and then lets the worker act on what it changed.
  std::function<void(std::function<void()>)> post;
};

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
