/// An engine that takes time and computes nothing. It has no thread and no memory, so thousands fit on one machine.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "engine/executor.hpp"
#include "engine/kv/tiers/tier_set.hpp"
#include "engine/timing/worker_timing.hpp"
#include "transport/bulk.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// Runs a task after a delay, on whatever clock the caller keeps.
using sim_timer = std::function<void(time_point::duration, std::function<void()>)>;

std::string sim_fingerprint(const worker_timing& timing);

/// A token follows from the one before it, its position, the seed and the prompt's images, so a resumed sequence goes
/// on as it would have. With no vocabulary, tokens are letters.
absl::StatusOr<std::unique_ptr<executor>> make_sim_executor(const worker_timing& timing, executor_options options,
                                                            sim_timer timer);

/// Reads take their time one after another, and move nothing.
std::unique_ptr<bulk_transport> make_sim_transport(const worker_timing& timing, sim_timer timer);

/// What a simulated object store holds. Workers on one thread may share it.
struct sim_bucket {
  absl::flat_hash_set<block_hash> held;
  std::deque<block_hash> by_age;
};

/// The same for the tiers. Nothing is stored, so the disk starts empty.
absl::StatusOr<tier_set> make_sim_tiers(const pb::WorkerSettings& settings, const worker_timing& timing,
                                        const kv_layout& kv, const sim_timer& timer,
                                        std::shared_ptr<sim_bucket> bucket = std::make_shared<sim_bucket>());

}  // namespace dynamo
