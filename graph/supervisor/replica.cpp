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

#include "base/log.hpp"
#include "graph/supervisor/child_process.hpp"
#include "graph/supervisor/node_factory.hpp"
#include "transport/error.hpp"
#include "transport/ucx.hpp"

namespace dynamo {
namespace {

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
  const auto make = [&](std::shared_ptr<node_context> context) {
    return role == pb::GATEWAY ? make_gateway(std::move(context)) : make_node(launch, std::move(context), record);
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
