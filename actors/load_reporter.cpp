#include "actors/load_reporter.hpp"

#include <utility>

namespace dynamo {

void load_reporter::on_topology() {
  std::erase_if(informed_, [this](replica_id gateway) { return !context_.members().has(gateway); });
}

void load_reporter::send(const pb::Load& load, std::map<replica_id, pb::Report> reports) {
  load.SerializeToString(&encoded_);
  if (encoded_ != reported_) {
    std::swap(encoded_, reported_);
    informed_.clear();
  }
  for (const auto* gateway : context_.members().with_role(pb::GATEWAY))
    if (informed_.insert(gateway->id()).second)
      *reports[gateway->id()].mutable_load() = load;
  for (auto& entry : reports)
    tell<pb::ToGateway>(context_, entry.first, [&](auto& message) { message.mutable_report()->Swap(&entry.second); });
}

}  // namespace dynamo
