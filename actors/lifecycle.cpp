#include "actors/lifecycle.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {

bool lifecycle::draining() const {
  const auto* self = context_.members().find(context_.id());
  return self != nullptr && self->state() == pb::Replica::DRAINING;
}

void lifecycle::on_topology(bool prepared) {
  const auto& members = context_.members();
  if (prepared && !members.proto().linking() && !std::exchange(reported_ready_, true))
    context_.report_ready();
  std::erase_if(cleared_by_, [&](replica_id gateway) { return !members.has(gateway); });
  report_if_drained();
}

void lifecycle::on_cleared(replica_id gateway) {
  cleared_by_.insert(gateway);
  report_if_drained();
}

void lifecycle::report_if_drained() {
  const auto has_cleared = [this](const pb::Replica* gateway) { return cleared_by_.contains(gateway->id()); };
  if (draining() && std::ranges::all_of(context_.members().with_role(pb::GATEWAY), has_cleared) &&
      !std::exchange(reported_drained_, true))
    context_.report_drained();
}

}  // namespace dynamo
