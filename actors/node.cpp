#include "actors/node.hpp"

#include "transport/error.hpp"

namespace dynamo {

void fail_job(node_context& context, const pb::Job& job, const absl::Status& cause) {
  tell<pb::ToGateway>(context, job.gateway(), [&](auto& message) {
    *message.mutable_report()->add_updates() = failed_update(job.sequence().id(), cause);
  });
}

void pass_along(node_context& context, pb::ToRouter message) {
  auto& path = *message.mutable_path();
  while (!path.empty()) {
    const replica_id next = path[0];
    path.erase(path.begin());
    if (context.members().has(next)) {
      context.send(next, std::move(message));
      return;
    }
    // A job may not skip a stage. Its gateway sees the same loss and sends it again.
    if (message.has_job())
      return;
  }
}

}  // namespace dynamo
