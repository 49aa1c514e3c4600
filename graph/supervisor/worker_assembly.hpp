#pragma once

#include <memory>

#include "actors/node.hpp"
#include "engine/executor.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

executor_options executor_options_for(const pb::WorkerSettings& settings);

/// Builds a worker around a device that was made with those options: its tiers, its transport and its logic. Fills in
/// what others need to know of it.
absl::StatusOr<std::shared_ptr<node<pb::ToWorker>>> assemble_worker(const pb::Launch& launch,
                                                                    std::shared_ptr<node_context> context,
                                                                    std::unique_ptr<executor> device,
                                                                    pb::Replica& record);

}  // namespace dynamo
