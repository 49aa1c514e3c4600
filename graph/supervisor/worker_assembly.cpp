#include "graph/supervisor/worker_assembly.hpp"

#include <spdlog/spdlog.h>

#include <iterator>
#include <string>
#include <utility>

#include "actors/worker/worker.hpp"
#include "engine/sim/sim_engine.hpp"

namespace dynamo {
namespace {

std::string describe(const tier_set& tiers, std::int64_t block_size) {
  std::string text;
  if (tiers.sizes.caches)
    text += fmt::format(", {} in host memory", tiers.sizes.slots * block_size);
  if (tiers.disk.medium)
    text += fmt::format(", {} on disk ({} found there)", tiers.disk.capacity * block_size,
                        std::ssize(tiers.disk.found) * block_size);
  if (tiers.object.medium)
    text += ", and an object store";
  return text;
}

}  // namespace

executor_options executor_options_for(const pb::WorkerSettings& settings) {
  return worker::options_for(settings);
}

absl::StatusOr<std::shared_ptr<node<pb::ToWorker>>> assemble_worker(const pb::Launch& launch,
                                                                    std::shared_ptr<node_context> context,
                                                                    std::unique_ptr<executor> device,
                                                                    pb::Replica& record) {
  const auto& keys = launch.node().worker();
  worker_hardware hardware{.device = std::move(device)};
  if (keys.engine() == pb::SIM) {
    const sim_timer timer = std::bind_front(&node_context::post_after, context);
    DYNAMO_ASSIGN_OR_RETURN(hardware.tiers, make_sim_tiers(keys, hardware.device->info().kv, timer));
    hardware.transport = make_sim_transport(keys.sim(), timer);
  } else {
    DYNAMO_ASSIGN_OR_RETURN(hardware.tiers, open_tiers(keys.tiers(), launch.node().name(), *hardware.device));
    const std::vector memory{hardware.device->kv_memory(), hardware.tiers.host_memory()};
    DYNAMO_ASSIGN_OR_RETURN(hardware.transport, make_bulk_transport(memory, launch.network().host()));
  }
  const auto& info = hardware.device->info();
  spdlog::info("{} {}: {}, KV for {} tokens{}", launch.node().name(), launch.id(), info.device,
               std::int64_t{info.kv.blocks} * info.kv.block_size, describe(hardware.tiers, info.kv.block_size));
  auto result = std::make_shared<worker>(std::move(context), keys, std::move(hardware));
  result->describe(record);
  record.set_model(launch.node().model());
  return result;
}

}  // namespace dynamo
