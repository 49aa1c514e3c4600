#include "graph/supervisor/replica.hpp"

#include <unistd.h>

#include <mutex>
#include <utility>

#include "base/log.hpp"
#include "graph/supervisor/node_factory.hpp"
#include "transport/error.hpp"
#include "transport/ucx.hpp"

namespace dynamo {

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

void prepare_process() {
  static std::once_flag once;
  std::call_once(once, [] {
    reclaim_sighup_from_ucx();
    start_logging();
  });
}

}  // namespace dynamo
