#include "graph/supervisor/native_worker.hpp"

#include <spdlog/spdlog.h>

#include <utility>

#include "actors/encoder/embedder_node.hpp"
#include "actors/weights/weights_node.hpp"
#include "engine/hub/hub.hpp"
#include "engine/model/native_executor.hpp"
#include "engine/model/native_vision.hpp"
#include "engine/model/text_encoder.hpp"
#include "engine/ranks/follower.hpp"
#include "graph/supervisor/host_plan.hpp"
#include "graph/supervisor/worker_assembly.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo {
namespace {

executor_options options_of(const pb::Launch& launch) {
  auto options = executor_options_for(launch.node().worker());
  options.cpu = {.threads = static_cast<int>(launch.threads()),
                 .cores = {launch.cores().begin(), launch.cores().end()},
                 .may_spin = launch.may_spin()};
  if (!launch.gpus().empty())
    options.gpu = {static_cast<int>(launch.gpus(0)), static_cast<int>(launch.gpu_sharers()),
                   launch.node().worker().kv_cache_is_auto()};
  return options;
}

const pb::Model& model_of(const pb::Launch& launch) {
  return launch.models().empty() ? pb::Model::default_instance() : launch.models(0);
}

snapshot_store snapshots_of(const pb::Launch& launch) {
  return {launch.node().snapshot(), launch.node().snapshot_dir()};
}

absl::StatusOr<model_store> open_store(const pb::Launch& launch) {
  const auto options = options_of(launch);
  auto shard = shard_of(launch.node());
  shard.rank = static_cast<int>(launch.rank());
  DYNAMO_ASSIGN_OR_RETURN(auto packer, make_packer(options));
  DYNAMO_ASSIGN_OR_RETURN(auto store,
                          model_store::open({model_of(launch).source(), model_of(launch).folder(), snapshots_of(launch),
                                             options.cpu.threads, shard, std::move(packer)}));
  if (const auto& config = store.config(); config && is_worker(launch.node().role()))
    DYNAMO_RETURN_IF_ERROR(check_native_options(*config, shard, options));
  return store;
}

absl::StatusOr<led_ranks> make_ranks(const pb::Launch& launch, const packed_model& weights,
                                     const roster_exchange& exchange, pb::Replica& record) {
  const auto options = options_of(launch);
  // A folder that could not take the weights has had its line in the log.
  const calibration_options timing{weights.image().file.empty() ? snapshot_store{} : snapshots_of(launch),
                                   model_of(launch).source(), launch.may_calibrate()};
  if (weights.shard().ranks() == 1) {
    DYNAMO_ASSIGN_OR_RETURN(auto device, make_native_executor(weights, options, timing));
    return led_ranks{std::move(device)};
  }
  const auto group = std::make_shared<rank_group>(weights.shard(), launch.network().host(), exchange);
  DYNAMO_ASSIGN_OR_RETURN(auto own, make_rank_executor(weights, options, *group));
  record.mutable_rank_pids()->Assign(group->pids().begin(), group->pids().end());
  return lead_ranks(group, std::move(own), options, timing);
}

absl::StatusOr<built_worker> build_worker(const pb::Launch& launch, const roster_exchange& exchange,
                                          const held_weights& weights, std::shared_ptr<node_context> context) {
  const bool is_encoder = launch.node().role() == pb::ENCODE;
  std::unique_ptr<vision_executor> tower;
  if (is_encoder || launch.node().worker().encodes()) {
    const auto options = options_of(launch);
    const auto gpu = options.gpu ? std::optional{options.gpu->index} : std::nullopt;
    DYNAMO_ASSIGN_OR_RETURN(tower, make_native_vision(*weights.model, options.cpu, gpu));
  }
  built_worker built;
  if (is_encoder) {
    if (!tower)
      return invalid("the model {} takes no images, so an encode node has nothing to run", model_of(launch).source());
    DYNAMO_ASSIGN_OR_RETURN(built.logic, assemble_encoder(launch, std::move(context), std::move(tower), built.record));
    return built;
  }
  DYNAMO_ASSIGN_OR_RETURN(auto ranks, make_ranks(launch, *weights.model, exchange, built.record));
  DYNAMO_ASSIGN_OR_RETURN(
      built.logic, assemble_worker(launch, std::move(context), std::move(ranks), std::move(tower), built.record));
  return built;
}

absl::StatusOr<any_node> build_embedder(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                        pb::Replica& record) {
  const auto& spec = launch.node();
  const auto options = options_of(launch);
  if (options.quantizes)
    return invalid("quantize does not work with a model for embeddings");
  DYNAMO_ASSIGN_OR_RETURN(const auto found, resolve_model(spec.worker().external().source(), model_parts::everything));
  DYNAMO_ASSIGN_OR_RETURN(
      auto model,
      text_encoder::load(found.folder, options.cpu, options.gpu ? std::optional{options.gpu->index} : std::nullopt));
  DYNAMO_ASSIGN_OR_RETURN(auto vocabulary, tokenizer::load(found.folder, snapshots_of(launch)));
  spdlog::info("{} {}: {}, embeddings of {} dimensions", spec.name(), launch.id(), model->device(), model->width());
  record.set_model(spec.model());
  return make_embedder(std::move(context), std::move(model), std::move(vocabulary), spec.worker(), record);
}

}  // namespace

absl::StatusOr<any_node> make_native_worker(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                            pb::Replica& record, std::function<void(pb::Replica)> announce,
                                            const roster_exchange& exchange) {
  const auto& spec = launch.node();
  if (spec.role() == pb::EMBEDDER)
    return build_embedder(launch, std::move(context), record);
  DYNAMO_ASSIGN_OR_RETURN(auto store, open_store(launch));
  return start_with_weights(std::move(context), std::move(store),
                            {.name = spec.name(),
                             .model = spec.model(),
                             .host = launch.network().host(),
                             .timeout = std::chrono::milliseconds{spec.worker().kv_lease_ms()},
                             .gives = spec.worker().peer_weights(),
                             .seeks = spec.worker().peer_weights() && launch.peers_may_have_weights(),
                             .build = std::bind_front(build_worker, launch, exchange),
                             .announce = std::move(announce)},
                            record);
}

absl::Status run_follower(const pb::Launch& launch, const roster_exchange& exchange) {
  DYNAMO_ASSIGN_OR_RETURN(auto store, open_store(launch));
  auto weights = store.restore();
  if (!weights) {
    DYNAMO_ASSIGN_OR_RETURN(weights, store.load({}));
  }
  rank_group group{weights->model->shard(), launch.network().host(), exchange};
  DYNAMO_ASSIGN_OR_RETURN(auto device, make_rank_executor(*weights->model, options_of(launch), group));
  DYNAMO_ASSIGN_OR_RETURN(auto transport, make_pool_transport(*device, {}, group.host()));
  spdlog::info("{} {}: {}", launch.node().name(), launch.id(), device->info().device);
  return follow_leader(group, std::move(device), std::move(transport));
}

}  // namespace dynamo
