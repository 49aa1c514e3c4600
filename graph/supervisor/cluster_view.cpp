#include "graph/supervisor/cluster_view.hpp"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "actors/sleeping_pool.hpp"
#include "actors/topology.hpp"
#include "graph/file/models.hpp"
#include "transport/protocol.hpp"

namespace dynamo {
namespace {

bool beats(const pb::ScaleOrder& a, const pb::ScaleOrder& b) {
  return std::pair{a.stamp(), a.id()} > std::pair{b.stamp(), b.id()};
}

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

template <class Predicate>
bool has_ready(const pb::Directory& directory, Predicate wanted) {
  return std::ranges::any_of(directory.processes(), [&](const pb::Process& process) {
    return std::ranges::any_of(process.replicas(), [&](const pb::Replica& replica) {
      return replica.state() == pb::Replica::READY && wanted(replica);
    });
  });
}

/// The lines of `found` that `known` lacks. `known` then holds `found`.
std::vector<std::string> take_fresh(std::set<std::string> found, std::set<std::string>& known) {
  std::vector<std::string> fresh;
  std::ranges::set_difference(found, known, std::back_inserter(fresh));
  known = std::move(found);
  return fresh;
}

}  // namespace

std::vector<pb::ScaleOrder> cluster_view::update(std::vector<pb::Host> others) {
  others_ = std::move(others);
  std::vector<pb::ScaleOrder> fresh;
  for (const auto& host : others_) {
    for (const auto& each : host.orders()) {
      auto& winner = winners_[each.node()];
      if (!beats(each, winner))
        continue;
      winner = each;
      // A host that has given an order has joined the contest for that node, even if etcd was away.
      if (listed_ || orders_.contains(each.node()))
        fresh.push_back(each);
    }
  }
  listed_ = true;
  return fresh;
}

std::vector<std::string> cluster_view::new_mismatches() {
  if (models_.empty())
    return {};
  std::set<std::string> found;
  for (const auto& host : others_) {
    for (const auto& process : host.directory().processes()) {
      for (const auto& replica : process.replicas()) {
        const auto own = models_.find(replica.node());
        const bool known = own != models_.end();
        if (!runs_model(replica.role()) || replica.state() != pb::Replica::READY ||
            (known && own->second == replica.model()))
          continue;
        found.insert(fmt::format(
            "the node '{}' of the host at '{}' serves {}, but this host's graph {}, so the two cannot work together",
            absl::Utf8SafeCHexEscape(replica.node()), absl::Utf8SafeCHexEscape(host.address()),
            graph_file::describe_model(replica.model()),
            known ? "expects " + graph_file::describe_model(own->second) : "has no worker of that name"));
      }
    }
  }
  return take_fresh(std::move(found), mismatches_);
}

std::vector<std::string> cluster_view::new_strangers() {
  if (nodes_.empty())
    return {};
  std::set<std::string> found;
  for (const auto& host : others_)
    for (const auto& entry : host.nodes())
      if (!nodes_.contains(entry.first))
        found.insert(
            fmt::format("the host at '{}' runs the node '{}', which this host's graph does not have; check that both "
                        "have the same graph file, and that other graphs have other prefixes in etcd",
                        absl::Utf8SafeCHexEscape(host.address()), absl::Utf8SafeCHexEscape(entry.first)));
  return take_fresh(std::move(found), strangers_);
}

std::map<std::string, std::uint32_t> cluster_view::add_counts(std::map<std::string, std::uint32_t> local) const {
  for (const auto& host : others_)
    for (const auto& entry : host.nodes())
      local[entry.first] += entry.second;
  return local;
}

bool cluster_view::runs(const std::string& node) const {
  return std::ranges::any_of(others_, [&](const pb::Host& host) { return host.nodes().contains(node); });
}

cluster_view::shares cluster_view::divide(const std::string& node, std::uint32_t total, shares own) const {
  auto result = std::move(own);
  for (const auto& host : others_)
    if (host.nodes().contains(node) && !host.directory().processes().empty())
      result[host.directory().processes(0).id()] = host.nodes().at(node);
  if (result.empty())
    return result;
  std::uint64_t sum = 0;
  for (auto& [host, count] : result)
    sum += count = std::min(count, total);
  for (; sum < total; ++sum)
    ++std::ranges::min_element(result, {}, &shares::value_type::second)->second;
  for (; sum > total; --sum)
    --std::ranges::max_element(result, {}, &shares::value_type::second)->second;
  return result;
}

bool cluster_view::has_senior_planner(const pb::Process& own) const {
  return std::ranges::any_of(others_, [&](const pb::Host& host) {
    if (!has_ready(host.directory(), [](const pb::Replica& replica) { return replica.role() == pb::PLANNER; }))
      return false;
    const auto& theirs = host.directory().processes(0);
    return std::pair{theirs.born_us(), theirs.id()} < std::pair{own.born_us(), own.id()};
  });
}

void cluster_view::order(const std::string& node, std::uint32_t replicas, std::uint64_t id, std::int64_t wall_clock_us,
                         const shares& by_host) {
  auto& latest = orders_[node] = {};
  latest.mutable_shares()->insert(by_host.begin(), by_host.end());
  latest.set_node(node);
  latest.set_replicas(replicas);
  latest.set_id(id);
  auto& winner = winners_[node];
  latest.set_stamp(std::max(wall_clock_us, std::min(winner.stamp(), std::numeric_limits<std::int64_t>::max() - 1) + 1));
  winner = latest;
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
  if (others_.empty())
    return local;
  const auto own = local;
  const auto is_awake_elsewhere = [&](const pb::Replica& expected, const pb::Directory& source) {
    const auto serves = [&](const pb::Directory& directory) {
      return &directory != &source &&
             has_ready(directory, [&](const pb::Replica& replica) { return replica.node() == expected.node(); });
    };
    return is_sleeping_pool(expected) && (serves(own) || std::ranges::any_of(others_, serves, &pb::Host::directory));
  };
  local.clear_expected();
  for (const auto& replica : own.expected())
    if (!is_awake_elsewhere(replica, own))
      *local.add_expected() = replica;
  for (const auto& host : others_) {
    local.mutable_processes()->MergeFrom(host.directory().processes());
    for (const auto& replica : host.directory().expected())
      if (!is_awake_elsewhere(replica, host.directory()))
        (*local.add_expected() = replica).set_host(host.address());
    for (const auto& health : host.directory().health())
      add_health(local, health);
  }
  return local;
}

}  // namespace dynamo
