#include "graph/supervisor/worker_assembly.hpp"

#include <spdlog/spdlog.h>

#include <iterator>
#include <string>
#include <utility>

#include "actors/worker/worker.hpp"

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

worker_node put_together(const pb::Launch& launch, std::shared_ptr<node_context> context, worker_hardware hardware,
                         pb::Replica& record) {
  const auto& info = hardware.device->info();
  spdlog::info("{} {}: {}, KV for {} tokens{}", launch.node().name(), launch.id(), info.device,
               std::int64_t{info.kv.blocks} * info.kv.block_size, describe(hardware.tiers, info.kv.block_size));
  auto result = std::make_shared<worker>(std::move(context), launch.node().worker(), std::move(hardware));
  result->describe(record);
  record.set_model(launch.node().model());
  return result;
}

}  // namespace

executor_options executor_options_for(const pb::WorkerSettings& settings) {
  return worker::options_for(settings);
}

absl::StatusOr<worker_node> assemble_worker(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                            std::unique_ptr<executor> device, pb::Replica& record) {
  worker_hardware hardware{.device = std::move(device)};
  DYNAMO_ASSIGN_OR_RETURN(hardware.tiers,
                          open_tiers(launch.node().worker().tiers(), launch.node().name(), *hardware.device));
  const std::vector memory{hardware.device->kv_memory(), hardware.tiers.host_memory()};
  DYNAMO_ASSIGN_OR_RETURN(hardware.transport, make_bulk_transport(memory, launch.network().host()));
  return put_together(launch, std::move(context), std::move(hardware), record);
}

absl::StatusOr<worker_node> assemble_sim_worker(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                                const worker_timing& timing, pb::Replica& record,
                                                std::shared_ptr<sim_bucket> bucket) {
  const auto& keys = launch.node().worker();
  const sim_timer timer = std::bind_front(&node_context::post_after, context);
  worker_hardware hardware{.transport = make_sim_transport(timing, timer)};
  DYNAMO_ASSIGN_OR_RETURN(hardware.device, make_sim_executor(timing, worker::options_for(keys), timer));
  DYNAMO_ASSIGN_OR_RETURN(hardware.tiers,
                          make_sim_tiers(keys, timing, hardware.device->info().kv, timer, std::move(bucket)));
  return put_together(launch, std::move(context), std::move(hardware), record);
}

}  // namespace dynamo
