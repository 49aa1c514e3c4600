#include "actors/load_reporter.hpp"

#include <utility>

namespace dynamo {

void load_reporter::on_topology() {
  std::erase_if(informed_, [this](replica_id gateway) { return !context_.members().has(gateway); });
}

void load_reporter::send(const pb::Load& load, std::map<replica_id, pb::Report> reports) {
  auto encoded = load.SerializeAsString();
  const bool changed = encoded != reported_;
  reported_ = std::move(encoded);
  for (const auto* gateway : context_.members().with_role(pb::GATEWAY))
    if (informed_.insert(gateway->id()).second || changed)
      reports.try_emplace(gateway->id());
  for (auto& entry : reports) {
    *entry.second.mutable_load() = load;
    tell<pb::ToGateway>(context_, entry.first, [&](auto& message) { message.mutable_report()->Swap(&entry.second); });
  }
}

}  // namespace dynamo
