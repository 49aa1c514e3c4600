#include "graph/supervisor/worker_assembly.hpp"

#include <spdlog/spdlog.h>

#include <iterator>
#include <string>
#include <utility>

#include "actors/encoder/encoder_node.hpp"
#include "actors/worker/worker.hpp"
#include "base/units.hpp"
#include "engine/gpu/checked_gpu.hpp"
#include "engine/hub/hub.hpp"
#include "engine/kv/tiers/transport_medium.hpp"
#include "engine/sim/sim_vision.hpp"
#include "graph/supervisor/host_plan.hpp"
#include "text/tokenizer/tokenizer.hpp"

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

/// A worker that has its weights from a peer may have none of the model's files yet.
absl::StatusOr<std::shared_ptr<const tokenizer>> load_vocabulary(const pb::Model& model,
                                                                 const snapshot_store& snapshots) {
  if (!model.folder().empty())
    return tokenizer::load(model.folder(), snapshots);
  DYNAMO_ASSIGN_OR_RETURN(const auto found, resolve_model(model.source(), model_parts::text_only));
  return tokenizer::load(found.folder, snapshots);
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

absl::StatusOr<worker_node> put_together(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                         encoder_hardware hardware, pb::Replica& record) {
  const auto& keys = launch.node().worker();
  spdlog::info("{} {}: {}, a cache of {} for embeddings", launch.node().name(), launch.id(),
               hardware.device->info().device, format_bytes(keys.embedding_cache_bytes()));
  record.set_model(launch.node().model());
  return make_encoder(std::move(context), keys, std::move(hardware), record);
}

}  // namespace

executor_options executor_options_for(const pb::WorkerSettings& settings) {
  return worker::options_for(settings);
}

absl::StatusOr<std::unique_ptr<bulk_transport>> make_pool_transport(executor& device,
                                                                    std::vector<std::span<std::byte>> more,
                                                                    const std::string& host) {
  std::unique_ptr<device_link> link;
  if (const auto gpu = device.info().gpu) {
    DYNAMO_ASSIGN_OR_RETURN(link, open_checked_link(*gpu, device.kv_memory()));
  }
  more.insert(more.begin(), device.kv_memory());
  return make_bulk_transport(std::move(more), host, std::move(link));
}

absl::StatusOr<worker_node> assemble_worker(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                            led_ranks ranks, std::unique_ptr<vision_executor> tower,
                                            pb::Replica& record) {
  worker_hardware hardware{.device = std::move(ranks.device)};
  auto& device = *hardware.device;
  if (computes(launch.node()) && !launch.models().empty())
    hardware.vocabulary = std::bind_front(load_vocabulary, launch.models(0),
                                          snapshot_store{launch.node().snapshot(), launch.node().snapshot_dir()});
  DYNAMO_ASSIGN_OR_RETURN(hardware.tiers, open_tiers(launch.node().worker().tiers(), launch.node().name(), device));
  std::vector memory{hardware.tiers.host_memory()};
  if (device.info().embedding_width > 0) {
    DYNAMO_ASSIGN_OR_RETURN(hardware.images,
                            image_hardware::make(std::move(tower), launch.node().worker(),
                                                 /*holds_values=*/true, device.kv_memory().size() + memory[0].size()));
    memory.push_back(hardware.images.landing.range());
  }
  DYNAMO_ASSIGN_OR_RETURN(auto own, make_pool_transport(device, std::move(memory), launch.network().host()));
  hardware.transports = std::make_unique<rank_transports>(std::move(own), std::move(ranks.followers));
  if (const auto& info = device.info(); info.gpu || info.kv.spread.ranks() > 1) {
    DYNAMO_ASSIGN_OR_RETURN(hardware.tiers.host, make_transport_medium(launch.id(), info.kv, *hardware.transports));
  }
  return put_together(launch, std::move(context), std::move(hardware), record);
}

absl::StatusOr<worker_node> assemble_sim_worker(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                                const worker_timing& timing, pb::Replica& record,
                                                std::shared_ptr<sim_bucket> bucket) {
  const auto& keys = launch.node().worker();
  const sim_timer timer = std::bind_front(&node_context::post_after, context);
  worker_hardware hardware{.transports = std::make_unique<rank_transports>(make_sim_transport(timing, timer))};
  DYNAMO_ASSIGN_OR_RETURN(hardware.device, make_sim_executor(timing, worker::options_for(keys), timer));
  DYNAMO_ASSIGN_OR_RETURN(hardware.tiers,
                          make_sim_tiers(keys, timing, hardware.device->info().kv, timer, std::move(bucket)));
  auto tower = keys.encodes() ? make_sim_vision(timing, timer) : nullptr;
  DYNAMO_ASSIGN_OR_RETURN(hardware.images, image_hardware::make(std::move(tower), keys, /*holds_values=*/false, 0));
  return put_together(launch, std::move(context), std::move(hardware), record);
}

absl::StatusOr<worker_node> assemble_encoder(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                             std::unique_ptr<vision_executor> tower, pb::Replica& record) {
  const auto make_transport = [&](std::span<std::byte> memory) {
    return make_bulk_transport(memory, launch.network().host());
  };
  return put_together(launch, std::move(context), encoder_hardware{std::move(tower), make_transport}, record);
}

absl::StatusOr<worker_node> assemble_sim_encoder(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                                 const worker_timing& timing, pb::Replica& record) {
  const sim_timer timer = std::bind_front(&node_context::post_after, context);
  encoder_hardware hardware{.device = make_sim_vision(timing, timer),
                            .make_transport = [&](std::span<std::byte>) { return make_sim_transport(timing, timer); },
                            .holds_values = false};
  return put_together(launch, std::move(context), std::move(hardware), record);
}

}  // namespace dynamo
