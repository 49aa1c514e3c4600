#include "graph/supervisor/replica.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <mutex>
#include <utility>

#include "base/log.hpp"
#include "graph/supervisor/host_plan.hpp"
#include "graph/supervisor/machine.hpp"
#include "graph/supervisor/node_factory.hpp"
#include "transport/error.hpp"
#include "transport/ucx.hpp"

namespace dynamo {

void start_replica(const actor_host::starter& start, const pb::Launch& launch, const actor_host::event_sink& events,
                   const actor_host::node_factory& make_resident, const roster_exchange& exchange) {
  const auto role = launch.node().role();
  const auto announce = [events, id = launch.id(), name = launch.node().name(), role](pb::Replica record) {
    record.set_id(id);
    record.set_node(name);
    record.set_role(role);
    record.set_pid(::getpid());
    pb::ToSupervisor event;
    *event.mutable_started() = std::move(record);
    events(std::move(event));
  };
  // The node runs before its host knows it, so what it announces must wait for the first announcement.
  const auto turn = std::make_shared<std::mutex>();
  const auto announce_later = [turn, announce](pb::Replica whole) {
    const std::lock_guard lock{*turn};
    announce(std::move(whole));
  };
  std::unique_lock first{*turn, std::defer_lock};
  pb::Replica record;
  const auto make = [&](std::shared_ptr<node_context> context) {
    auto made = role == pb::GATEWAY || role == pb::PLANNER
                    ? make_resident(std::move(context))
                    : make_node(launch, std::move(context), record, announce_later, exchange);
    first.lock();
    return made;
  };
  if (takes_cores(launch.node()))
    bind_to_numa_node(launch);
  if (const auto status = guarded(launch.node().name(), [&] { return start(make); }); status.ok()) {
    announce(std::move(record));
  } else {
    pb::ToSupervisor event;
    *event.mutable_failed() = to_proto(status);
    events(std::move(event));
  }
}

void prepare_process() {
  static std::once_flag once;
  std::call_once(once, [] {
    reclaim_sighup_from_ucx();
    start_logging();
  });
}

void raise_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0)
    return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace dynamo
