#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "actors/router/worker_table.hpp"
#include "base/status.hpp"
#include "transport/proto/graph.pb.h"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

using worker_task = pb::Candidate::Task;

/// A sequence as workers of one KV format see it.
struct demand {
  int tokens = 0;  ///< The prompt, and what earlier attempts have generated.
  int block_size = 0;
  double expected_output = 0;
  double usual_output = 0;     ///< Of the model's sequences.
  double peer_disk_share = 0;  ///< Of the prefix that a peer would lend, what the peer must read from its disk.
  bool explained = false;      ///< The costs of the losers will be shown.
  std::shared_ptr<const block_chain> chain;  ///< The blocks that a cache could supply.

  int blocks() const { return (tokens + block_size - 1) / block_size; }
};

struct candidate {
  const worker_view* worker = nullptr;
  const demand* wanted = nullptr;
  std::uint32_t overlap = 0;  ///< Leading blocks that its device has.
  std::uint32_t host = 0;     ///< These three are the blocks after those that it could restore.
  std::uint32_t disk = 0;
  std::uint32_t peer = 0;
  double cost = 0;

  bool has_lower_blocks() const { return (host | disk) != 0; }
  int cached_tokens() const { return static_cast<int>(overlap) * wanted->block_size; }
  int new_blocks() const { return wanted->blocks() - static_cast<int>(overlap); }
  int new_tokens() const { return wanted->tokens - cached_tokens(); }
};

/// What a worker that computes the prompt is expected to restore: the blocks of each source that beats computing them.
struct restoration {
  int tokens = 0;
  int pulled_tokens = 0;  ///< Of those, from a peer.
  double seconds = 0;
};

restoration predict_restore(const candidate& option);

/// The time that giving `part` of a sequence to the worker would cost, to that sequence and to all others, of
/// which `crowd` are held up by its work.
double predict_seconds(worker_task part, const candidate& option, double crowd);

/// The same where those are the worker's own streams.
inline double predict_seconds(worker_task part, const candidate& option) {
  return predict_seconds(part, option, option.worker->load.work.streams);
}

class routing_policy {
public:
  virtual ~routing_policy() = default;

  /// Sets each one's cost.
  virtual void score(worker_task part, std::span<candidate> options, const worker_table& workers) = 0;

  /// Of at least one: the cheapest, and of those the one that has waited longest for its turn.
  virtual const candidate& pick(std::span<const candidate> options);
};

absl::StatusOr<std::unique_ptr<routing_policy>> make_routing_policy(const pb::RouterSettings& settings,
                                                                    std::uint64_t seed);

}  // namespace dynamo
