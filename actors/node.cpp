#include "actors/node.hpp"

#include "transport/error.hpp"

namespace dynamo {

void fail_job(node_context& context, replica_id gateway, sequence_id id, const absl::Status& cause) {
  tell<pb::ToGateway>(context, gateway,
                      [&](auto& message) { *message.mutable_report()->add_updates() = failed_update(id, cause); });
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
    // A job may not skip a stage. Its gateway may still have a link to the replica that is gone from here.
    if (message.has_job()) {
      tell<pb::ToGateway>(context, message.job().gateway(),
                          [&](auto& reply) { reply.mutable_lost()->set_id(message.job().sequence().id()); });
      return;
    }
  }
}

}  // namespace dynamo
