#include "graph/supervisor/worker_assembly.hpp"

#include <spdlog/spdlog.h>

#include <utility>

#include "actors/worker/worker.hpp"
#include "engine/sim/sim_engine.hpp"

namespace dynamo {

executor_options executor_options_for(const pb::WorkerSettings& settings) {
  return worker::options_for(settings);
}

absl::StatusOr<std::shared_ptr<node<pb::ToWorker>>> assemble_worker(const pb::Launch& launch,
                                                                    std::shared_ptr<node_context> context,
                                                                    std::unique_ptr<executor> device,
                                                                    pb::Replica& record) {
  const auto& keys = launch.node().worker();
  std::unique_ptr<bulk_transport> transport;
  if (keys.engine() == pb::SIM) {
    transport = make_sim_transport(keys.sim(), std::bind_front(&node_context::post_after, context));
  } else {
    DYNAMO_ASSIGN_OR_RETURN(transport, make_bulk_transport(device->kv_memory(), launch.network().host()));
  }
  const auto& info = device->info();
  spdlog::info("{} {}: {}, KV for {} tokens", launch.node().name(), launch.id(), info.device,
               std::int64_t{info.kv.blocks} * info.kv.block_size);
  auto result = std::make_shared<worker>(std::move(context), keys, std::move(device), std::move(transport));
  result->describe(record);
  record.set_model(launch.node().model());
  return result;
}

}  // namespace dynamo
