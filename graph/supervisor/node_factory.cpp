#include "graph/supervisor/node_factory.hpp"

#include <utility>

#include "actors/router/router.hpp"
#include "actors/stage/stage_node.hpp"
#include "actors/weights/weights_node.hpp"
#include "base/task_thread.hpp"
#include "engine/echo_executor.hpp"
#include "engine/model/native_executor.hpp"
#include "engine/model/native_vision.hpp"
#include "graph/api/kinds.hpp"
#include "graph/supervisor/worker_assembly.hpp"

namespace dynamo {
namespace {

using context_ptr = std::shared_ptr<node_context>;
using announcer = std::function<void(pb::Replica)>;

absl::StatusOr<any_node> make_stage(const pb::Launch& launch, context_ptr context) {
  const auto& spec = launch.node();
  const auto kind = find_kind(spec.kind());
  if (!kind)
    return invalid("the kind '{}' is unknown in a child process; call register_kind before init", spec.kind());
  const auto make = [&]() -> absl::StatusOr<stage> { return kind->make({spec.stage().begin(), spec.stage().end()}); };
  DYNAMO_ASSIGN_OR_RETURN(auto code, guarded(spec.name(), make));
  auto inspect = [name = spec.name(), code = std::move(code)](const std::string& id, std::string& prompt,
                                                              int& max_tokens) {
    return guarded(name, [&]() -> absl::Status {
      stage_request seen{.id = id, .prompt = std::move(prompt), .max_tokens = max_tokens};
      if (const auto refusal = code(seen))
        return absl::PermissionDeniedError(*refusal);
      prompt = std::move(seen.prompt);
      max_tokens = seen.max_tokens;
      return absl::OkStatus();
    });
  };
  std::map<std::string, std::filesystem::path> folders;
  for (const auto& model : launch.models())
    folders[model.key()] = model.folder();
  return std::make_shared<stage_node>(std::move(context), std::move(inspect), std::move(folders),
                                      std::chrono::milliseconds{spec.stage_timeout_ms()},
                                      std::bind_front(&task_thread::post, std::make_shared<task_thread>()),
                                      snapshot_store{spec.snapshot(), spec.snapshot_dir()});
}

absl::StatusOr<any_node> make_router(const pb::Launch& launch, context_ptr context) {
  const auto& keys = launch.node().router();
  DYNAMO_ASSIGN_OR_RETURN(auto policy, make_routing_policy(keys, launch.id()));
  return std::make_shared<router>(std::move(context), keys, std::move(policy));
}

absl::StatusOr<any_node> make_native_worker(const pb::Launch& launch, const executor_options& options,
                                            context_ptr context, pb::Replica& record, announcer announce) {
  const auto& spec = launch.node();
  const auto& model = launch.models().empty() ? pb::Model::default_instance() : launch.models(0);
  const snapshot_store snapshots{spec.snapshot(), spec.snapshot_dir()};
  DYNAMO_ASSIGN_OR_RETURN(auto store,
                          model_store::open({model.source(), model.folder(), snapshots, options.cpu.threads}));
  if (const auto& config = store.config(); config && is_worker(spec.role()))
    DYNAMO_RETURN_IF_ERROR(check_native_options(*config, options));

  auto build = [launch, options, snapshots, source = model.source()](
                   const held_weights& weights, context_ptr inner) -> absl::StatusOr<built_worker> {
    const bool is_encoder = launch.node().role() == pb::ENCODE;
    std::unique_ptr<vision_executor> tower;
    if (is_encoder || launch.node().worker().encodes()) {
      DYNAMO_ASSIGN_OR_RETURN(tower, make_native_vision(*weights.model, options.cpu));
    }
    built_worker built;
    if (is_encoder) {
      if (!tower)
        return invalid("the model {} takes no images, so an encode node has nothing to run", source);
      DYNAMO_ASSIGN_OR_RETURN(built.logic, assemble_encoder(launch, std::move(inner), std::move(tower), built.record));
      return built;
    }
    // A folder that could not take the weights has had its line in the log.
    const calibration_options timing{weights.model->image().file.empty() ? snapshot_store{} : snapshots, source,
                                     launch.may_calibrate()};
    DYNAMO_ASSIGN_OR_RETURN(auto device, make_native_executor(*weights.model, options, timing));
    DYNAMO_ASSIGN_OR_RETURN(
        built.logic, assemble_worker(launch, std::move(inner), std::move(device), std::move(tower), built.record));
    return built;
  };
  return start_with_weights(std::move(context), std::move(store),
                            {.name = spec.name(),
                             .model = spec.model(),
                             .host = launch.network().host(),
                             .timeout = std::chrono::milliseconds{spec.worker().kv_lease_ms()},
                             .gives = spec.worker().peer_weights(),
                             .seeks = spec.worker().peer_weights() && launch.peers_may_have_weights(),
                             .build = std::move(build),
                             .announce = std::move(announce)},
                            record);
}

absl::StatusOr<any_node> make_worker(const pb::Launch& launch, context_ptr context, pb::Replica& record,
                                     announcer announce) {
  const auto& keys = launch.node().worker();
  const auto folder = launch.models().empty() ? std::string{} : launch.models(0).folder();
  auto options = executor_options_for(keys);
  options.cpu = {.threads = static_cast<int>(launch.threads()),
                 .cores = {launch.cores().begin(), launch.cores().end()},
                 .may_spin = launch.may_spin()};
  if (keys.engine() == pb::NATIVE)
    return make_native_worker(launch, options, std::move(context), record, std::move(announce));
  if (keys.engine() == pb::SIM) {
    DYNAMO_ASSIGN_OR_RETURN(const auto timing, timing_of(keys, folder, launch.node().role()));
    return launch.node().role() == pb::ENCODE ? assemble_sim_encoder(launch, std::move(context), timing, record)
                                              : assemble_sim_worker(launch, std::move(context), timing, record);
  }
  DYNAMO_ASSIGN_OR_RETURN(auto device, make_echo_executor(options));
  return assemble_worker(launch, std::move(context), std::move(device), nullptr, record);
}

}  // namespace

absl::StatusOr<any_node> make_node(const pb::Launch& launch, context_ptr context, pb::Replica& record,
                                   announcer announce) {
  if (runs_model(launch.node().role()))
    return make_worker(launch, std::move(context), record, std::move(announce));
  return launch.node().role() == pb::STAGE ? make_stage(launch, std::move(context))
                                           : make_router(launch, std::move(context));
}

}  // namespace dynamo
