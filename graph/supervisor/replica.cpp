#include "graph/supervisor/replica.hpp"

#include <fcntl.h>
#include <semaphore.h>
#include <spdlog/spdlog.h>
#include <sys/prctl.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "actors/router/router.hpp"
#include "actors/stage/stage_node.hpp"
#include "actors/worker/worker.hpp"
#include "base/log.hpp"
#include "engine/echo_executor.hpp"
#include "engine/model/native_executor.hpp"
#include "graph/api/kinds.hpp"
#include "graph/supervisor/child_process.hpp"
#include "transport/error.hpp"
#include "transport/ucx.hpp"

namespace dynamo {
namespace {

using context_ptr = std::shared_ptr<node_context>;

/// Runs an embedding program's code, and turns what it throws into an error.
template <class Call>
auto guarded(const std::string& node, Call call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::exception& thrown) {
    return make_error(absl::StatusCode::kInternal, "{} failed: {}", node, thrown.what());
  } catch (...) {
    return make_error(absl::StatusCode::kInternal, "{} failed with an unknown exception", node);
  }
}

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
  return std::make_shared<stage_node>(std::move(context), std::move(inspect), launch.model_folder());
}

absl::StatusOr<any_node> make_router(const pb::Launch& launch, context_ptr context) {
  DYNAMO_ASSIGN_OR_RETURN(auto policy, make_routing_policy(launch.node().router().policy()));
  return std::make_shared<router>(std::move(context), std::move(policy));
}

absl::StatusOr<any_node> make_worker(const pb::Launch& launch, context_ptr context, pb::Replica& record) {
  const auto& keys = launch.node().worker();
  auto options = worker::options_for(keys);
  options.cpu = {.threads = static_cast<int>(launch.threads()),
                 .cores = {launch.cores().begin(), launch.cores().end()},
                 .may_spin = launch.may_spin()};
  auto made =
      keys.engine() == pb::ECHO ? make_echo_executor(options) : make_native_executor(launch.model_folder(), options);
  DYNAMO_ASSIGN_OR_RETURN(auto device, std::move(made));
  std::unique_ptr<bulk_transport> transport;
  if (launch.moves_kv()) {
    DYNAMO_ASSIGN_OR_RETURN(transport, make_bulk_transport(device->kv_memory(), launch.network().host()));
  }
  const auto& info = device->info();
  spdlog::info("{} {}: {}, KV for {} tokens", launch.node().name(), launch.id(), info.device,
               std::int64_t{info.kv.blocks} * info.kv.block_size);
  auto result = std::make_shared<worker>(std::move(context), keys, std::move(device), std::move(transport));
  *record.mutable_kv_format() = result->kv_format();
  *record.mutable_load() = result->load();
  return result;
}

void tell_supervisor(const pb::ToSupervisor& event) {
  static std::mutex writing;
  const std::lock_guard lock{writing};
  write_frame(child_channel, event);
}

/// systemd and pkill signal every process at once, which must not cut short the streams that the gateway is draining.
/// A handler, because the threads that libraries have started already cannot be made to block the signals.
void forward_termination() {
  static sem_t signalled;
  ::sem_init(&signalled, 0, 0);
  for (const int number : {SIGTERM, SIGINT})
    std::signal(number, [](int) { ::sem_post(&signalled); });
  std::thread{[] {
    while (::sem_wait(&signalled) != 0) {
    }
    pb::ToSupervisor event;
    event.set_terminated(true);
    tell_supervisor(event);
  }}.detach();
}

absl::Status serve_supervisor(const pb::Launch& launch) {
  DYNAMO_ASSIGN_OR_RETURN(const auto host, actor_host::create(launch.network()));
  DYNAMO_RETURN_IF_ERROR(host->listen());
  pb::ToSupervisor event;
  *event.mutable_listening() = host->describe();
  tell_supervisor(event);
  start_replica(*host, launch, tell_supervisor);
  for (pb::ToChild order; read_frame(child_channel, order);)
    host->update(order.directory());
  return absl::OkStatus();
}

}  // namespace

void start_replica(actor_host& host, const pb::Launch& launch, const actor_host::event_sink& events,
                   const actor_host::node_factory& make_gateway) {
  pb::ToSupervisor event;
  auto& record = *event.mutable_started();
  const auto role = launch.node().role();
  const auto make = [&](context_ptr context) -> absl::StatusOr<any_node> {
    switch (role) {
      case pb::GATEWAY:
        return make_gateway(std::move(context));
      case pb::STAGE:
        return make_stage(launch, std::move(context));
      case pb::ROUTER:
        return make_router(launch, std::move(context));
      default:
        return make_worker(launch, std::move(context), record);
    }
  };
  const auto status = guarded(launch.node().name(), [&] { return host.start(launch.id(), make, events); });
  if (status.ok()) {
    record.set_id(launch.id());
    record.set_node(launch.node().name());
    record.set_role(role);
    record.set_pid(::getpid());
  } else {
    *event.mutable_failed() = to_proto(status);
  }
  events(std::move(event));
}

void run_child() {
  // If the supervisor died before this line, the channel is closed and that ends us instead.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::prctl(PR_SET_NAME, program_invocation_short_name);
  ::fcntl(child_channel, F_SETFD, FD_CLOEXEC);
  prepare_process();
  forward_termination();
  pb::ToChild order;
  if (!read_frame(child_channel, order) || !order.has_launch()) {
    fmt::print(stderr, "{} is for processes that a supervisor starts\n", child_flag);
    std::_Exit(2);
  }
  pb::ToSupervisor event;
  if (const auto status = serve_supervisor(order.launch()); !status.ok()) {
    *event.mutable_failed() = to_proto(status);
    tell_supervisor(event);
  }
  std::exit(0);
}

void prepare_process() {
  static std::once_flag once;
  std::call_once(once, [] {
    reclaim_sighup_from_ucx();
    start_logging();
  });
}

}  // namespace dynamo
