#pragma once

#include <map>
#include <utility>

#include "actors/diffusion/media_messages.hpp"

namespace dynamo {

/// Tells each gateway what a replica that takes jobs has on hand for the others, whenever that changes.
class backlog_teller {
public:
  /// Each of `jobs` has a `gateway` and an `order`.
  template <class Jobs>
  void tell_all(node_context& context, const Jobs& jobs) {
    std::erase_if(told_, [&](const auto& entry) { return !context.members().has(entry.first); });
    for (const auto* gateway : context.members().with_role(pb::GATEWAY)) {
      std::pair<std::uint32_t, double> others;
      for (const auto& each : jobs)
        if (each.gateway != gateway->id())
          others = {others.first + 1, others.second + work_of(each.order)};
      if (const auto [known, is_new] = told_.try_emplace(gateway->id(), others);
          !is_new && std::exchange(known->second, others) == others)
        continue;
      tell_media<pb::ToGateway>(context, gateway->id(), [&](auto& message) {
        message.mutable_backlog()->set_jobs(others.first);
        message.mutable_backlog()->set_work(others.second);
      });
    }
  }

private:
  std::map<replica_id, std::pair<std::uint32_t, double>> told_;
};

}  // namespace dynamo
