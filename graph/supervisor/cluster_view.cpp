#include "graph/supervisor/cluster_view.hpp"

#include <algorithm>
#include <utility>

#include "transport/protocol.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_remembered_orders = 16384;

void add_health(pb::Directory& directory, const pb::NodeHealth& other) {
  for (auto& known : *directory.mutable_health()) {
    if (known.node() != other.node())
      continue;
    known.set_restarts(known.restarts() + other.restarts());
    if (other.crash_loop() && !known.crash_loop()) {
      known.set_crash_loop(true);
      known.set_last_failure(other.last_failure());
    }
    return;
  }
  *directory.add_health() = other;
}

}  // namespace

std::vector<pb::ScaleOrder> cluster_view::update(std::vector<pb::Host> others) {
  others_ = std::move(others);
  std::vector<pb::ScaleOrder> fresh;
  std::set<std::uint64_t> standing;
  for (const auto& host : others_) {
    for (const auto& each : host.orders()) {
      standing.insert(each.id());
      if (!seen_.insert(each.id()).second)
        continue;
      seen_by_age_.push_back(each.id());
      if (listed_)
        fresh.push_back(each);
    }
  }
  listed_ = true;
  while (seen_.size() > standing.size() + max_remembered_orders) {
    const auto oldest = seen_by_age_.front();
    seen_by_age_.pop_front();
    if (standing.contains(oldest))
      seen_by_age_.push_back(oldest);
    else
      seen_.erase(oldest);
  }
  return fresh;
}

bool cluster_view::runs(const std::string& node) const {
  return std::ranges::any_of(others_, [&](const pb::Host& host) { return host.nodes().contains(node); });
}

void cluster_view::order(const std::string& node, std::uint32_t replicas, std::uint64_t id) {
  auto& latest = orders_[node];
  latest.set_node(node);
  latest.set_replicas(replicas);
  latest.set_id(id);
}

pb::Host cluster_view::record(const std::string& address, const pb::Directory& local,
                              const std::map<std::string, std::uint32_t>& counts) const {
  pb::Host host;
  host.set_protocol(protocol_version);
  host.set_address(address);
  *host.mutable_directory() = local;
  host.mutable_directory()->clear_edges();
  host.mutable_nodes()->insert(counts.begin(), counts.end());
  for (const auto& [node, latest] : orders_)
    *host.add_orders() = latest;
  return host;
}

pb::Directory cluster_view::merge(pb::Directory local) const {
  for (const auto& host : others_) {
    local.mutable_processes()->MergeFrom(host.directory().processes());
    local.mutable_expected()->MergeFrom(host.directory().expected());
    for (const auto& health : host.directory().health())
      add_health(local, health);
  }
  return local;
}

}  // namespace dynamo
