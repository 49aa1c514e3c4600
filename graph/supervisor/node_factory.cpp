#include "graph/supervisor/node_factory.hpp"

#include <utility>

#include "actors/router/router.hpp"
#include "actors/stage/stage_node.hpp"
#include "base/task_thread.hpp"
#include "engine/echo_executor.hpp"
#include "graph/api/kinds.hpp"
#include "graph/supervisor/external_node.hpp"
#include "graph/supervisor/native_worker.hpp"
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

absl::StatusOr<any_node> make_worker(const pb::Launch& launch, context_ptr context, pb::Replica& record,
                                     announcer announce, const roster_exchange& exchange) {
  const auto& keys = launch.node().worker();
  const auto folder = launch.models().empty() ? std::string{} : launch.models(0).folder();
  if (is_external(keys.engine()))
    return make_external_node(launch, std::move(context), record, std::move(announce), exchange);
  if (keys.engine() == pb::NATIVE)
    return make_native_worker(launch, std::move(context), record, std::move(announce), exchange);
  if (keys.engine() == pb::SIM) {
    DYNAMO_ASSIGN_OR_RETURN(const auto timing, timing_of(keys, folder, launch.node().role()));
    return launch.node().role() == pb::ENCODE ? assemble_sim_encoder(launch, std::move(context), timing, record)
                                              : assemble_sim_worker(launch, std::move(context), timing, record);
  }
  DYNAMO_ASSIGN_OR_RETURN(auto device, make_echo_executor(executor_options_for(keys)));
  return assemble_worker(launch, std::move(context), {std::move(device)}, nullptr, record);
}

}  // namespace

absl::StatusOr<any_node> make_node(const pb::Launch& launch, context_ptr context, pb::Replica& record,
                                   announcer announce, const roster_exchange& exchange) {
  if (has_engine(launch.node().role()))
    return make_worker(launch, std::move(context), record, std::move(announce), exchange);
  return launch.node().role() == pb::STAGE ? make_stage(launch, std::move(context))
                                           : make_router(launch, std::move(context));
}

}  // namespace dynamo
