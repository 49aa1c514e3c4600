#pragma once

#include <memory>

#include "actors/node.hpp"
#include "engine/executor.hpp"
#include "engine/ranks/leader.hpp"
#include "engine/sim/sim_engine.hpp"
#include "engine/vision_executor.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

executor_options executor_options_for(const pb::WorkerSettings& settings);

/// Registers the device's pool, and after it `more`.
absl::StatusOr<std::unique_ptr<bulk_transport>> make_pool_transport(executor& device,
                                                                    std::vector<std::span<std::byte>> more,
                                                                    const std::string& host);

using worker_node = std::shared_ptr<node<pb::ToWorker>>;

/// Builds a worker around a device that was made with those options: its tiers, its transport and its logic. Fills in
/// what others need to know of it. `tower` is null unless it encodes.
absl::StatusOr<worker_node> assemble_worker(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                            led_ranks ranks, std::unique_ptr<vision_executor> tower,
                                            pb::Replica& record);

/// The same around a device, tiers and a transport that only take time, on the clock of `context`.
absl::StatusOr<worker_node> assemble_sim_worker(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                                const worker_timing& timing, pb::Replica& record,
                                                std::shared_ptr<sim_bucket> bucket = std::make_shared<sim_bucket>());

/// These two do the same for an encoder.
absl::StatusOr<worker_node> assemble_encoder(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                             std::unique_ptr<vision_executor> tower, pb::Replica& record);
absl::StatusOr<worker_node> assemble_sim_encoder(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                                 const worker_timing& timing, pb::Replica& record);

}  // namespace dynamo
