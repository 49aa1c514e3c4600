#include "graph/supervisor/child_main.hpp"

#include <fcntl.h>
#include <semaphore.h>
#include <sys/prctl.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "graph/supervisor/child_process.hpp"
#include "graph/supervisor/replica.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

void tell_supervisor(const pb::ToSupervisor& event) {
  static std::mutex writing;
  const std::lock_guard lock{writing};
  write_frame(child_channel, to_frame(event));
}

void answer_ping() {
  pb::ToSupervisor event;
  event.set_alive(true);
  tell_supervisor(event);
}

/// systemd and pkill signal every process at once, and what follows is the supervisor's to decide. A handler, because
/// the threads that libraries have started already cannot be made to block the signals.
void forward_signals() {
  static sem_t signalled;
  ::sem_init(&signalled, 0, 0);
  for (const int number : {SIGTERM, SIGINT})
    std::signal(number, [](int) { ::sem_post(&signalled); });
  std::signal(SIGHUP, SIG_IGN);
  const auto held = signals_held_for_child();
  ::pthread_sigmask(SIG_UNBLOCK, &held, nullptr);
  std::thread{[] {
    while (::sem_wait(&signalled) != 0) {
    }
    pb::ToSupervisor event;
    event.set_terminated(true);
    tell_supervisor(event);
  }}.detach();
}

absl::Status serve(const pb::Launch& launch) {
  std::atomic<bool> loaded = false;
  DYNAMO_ASSIGN_OR_RETURN(const auto host, actor_host::create(launch.network()));
  DYNAMO_RETURN_IF_ERROR(host->listen());
  pb::ToSupervisor listening;
  *listening.mutable_listening() = host->describe();
  tell_supervisor(listening);

  const auto report = [&loaded](const pb::ToSupervisor& event) {
    loaded = true;
    tell_supervisor(event);
  };
  const std::jthread loader{[&] { start_replica(host->start_later(launch.id(), report), launch, report); }};
  for (pb::ToChild order; read_frame(child_channel, order);) {
    if (order.has_directory())
      host->update(order.directory());
    else
      host->probe(answer_ping);
  }
  if (!loaded)
    std::_Exit(0);
  return absl::OkStatus();
}

}  // namespace

void run_child() {
  // If the supervisor died before this line, the channel is closed and that ends us instead.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::prctl(PR_SET_NAME, program_invocation_short_name);
  ::fcntl(child_channel, F_SETFD, FD_CLOEXEC);
  prepare_process();
  raise_descriptor_limit();
  forward_signals();
  pb::ToChild order;
  if (!read_frame(child_channel, order) || !order.has_launch()) {
    fmt::print(stderr, "{} is for processes that a supervisor starts\n", child_flag);
    std::_Exit(2);
  }
  const auto status = serve(order.launch());
  if (!status.ok()) {
    pb::ToSupervisor event;
    *event.mutable_failed() = to_proto(status);
    tell_supervisor(event);
  }
  std::exit(status.ok() ? 0 : 1);
}

}  // namespace dynamo
