#include "graph/supervisor/child_main.hpp"

#include <fcntl.h>
#include <semaphore.h>
#include <sys/prctl.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include "graph/supervisor/child_process.hpp"
#include "graph/supervisor/external_node.hpp"
#include "graph/supervisor/host_plan.hpp"
#include "graph/supervisor/machine.hpp"
#include "graph/supervisor/native_worker.hpp"
#include "graph/supervisor/node_factory.hpp"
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

void tell_failure(const absl::Status& cause) {
  pb::ToSupervisor event;
  *event.mutable_failed() = to_proto(cause);
  tell_supervisor(event);
}

/// A rank's card goes to the supervisor, whose answer comes to the thread that reads orders.
class roster_post {
public:
  roster_exchange exchange() {
    return [roster = roster_.get_future().share()](pb::RankCard card) {
      pb::ToSupervisor event;
      *event.mutable_card() = std::move(card);
      tell_supervisor(event);
      return roster.get();
    };
  }

  void deliver(const pb::Roster& roster) { roster_.set_value(roster); }

private:
  std::promise<pb::Roster> roster_;
};

/// A rank after the first has no actor, and nothing to hand over when it ends.
[[noreturn]] void follow(const pb::Launch& launch) {
  roster_post post;
  std::thread{[&launch, exchange = post.exchange()] {
    const auto cause = guarded(launch.node().name(), [&] {
      return launches_engine(launch.node()) ? run_engine_follower(launch, exchange) : run_follower(launch, exchange);
    });
    // When the first rank has ended as it should, the order to do the same is on its way.
    if (absl::IsUnavailable(cause))
      std::this_thread::sleep_for(std::chrono::milliseconds{launch.node().heartbeat_timeout_ms()});
    tell_failure(make_error(cause.code(), "rank {}: {}", launch.rank(), message_of(cause)));
  }}.detach();
  for (pb::ToChild order; read_frame(child_channel, order);) {
    if (order.has_roster())
      post.deliver(order.roster());
    else
      answer_ping();
  }
  std::_Exit(0);
}

absl::Status serve(const pb::Launch& launch) {
  if (launch.rank() > 0)
    follow(launch);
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
  roster_post post;
  const std::jthread loader{[&, exchange = post.exchange()] {
    start_replica(host->start_later(launch.id(), report), launch, report, {}, exchange);
  }};
  for (pb::ToChild order; read_frame(child_channel, order);) {
    if (order.has_directory())
      host->update(order.directory());
    else if (order.has_roster())
      post.deliver(order.roster());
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
  // Otherwise NCCL connects in the middle of a step, where it could wait for a dead rank or find the memory taken.
  ::setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);
  bind_to_numa_node(order.launch());
  const auto status = serve(order.launch());
  if (!status.ok())
    tell_failure(status);
  std::exit(status.ok() ? 0 : 1);
}

}  // namespace dynamo
