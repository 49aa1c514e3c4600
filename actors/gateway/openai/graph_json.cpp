#include "actors/gateway/openai/graph_json.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "actors/gateway/openai/wire.hpp"
#include "actors/topology.hpp"

namespace dynamo::openai {
namespace {

/// Every tier is listed, with zeros if the worker lacks it.
std::string describe_tiers(const pb::Load& load) {
  std::vector<std::string> tiers;
  for (const auto tier : {pb::HOST, pb::DISK, pb::OBJECT, pb::PEER}) {
    const auto found = std::find_if(load.tiers().begin(), load.tiers().end(),
                                    [&](const pb::TierLoad& each) { return each.tier() == tier; });
    const auto& each = found == load.tiers().end() ? pb::TierLoad::default_instance() : *found;
    tiers.push_back(fmt::format(
        R"("{}":{{"stored_blocks":{},"total_blocks":{},"written_blocks":{},"restored_blocks":{},"failures":{}}})",
        tier_name(tier), each.stored_blocks(), each.total_blocks(), each.written_blocks(), each.restored_blocks(),
        each.failures()));
  }
  return fmt::format(R"(,"pinned_blocks":{},"tiers":{{{}}})", load.pinned_blocks(), fmt::join(tiers, ","));
}

std::string describe_tower(const pb::EncoderLoad& load) {
  return fmt::format(R"("encoder":{{"queued_images":{},"encoded_images":{},"encoded_tokens":{},"failures":{},)"
                     R"("cache":{{"stored_images":{},"stored_bytes":{},"total_bytes":{},"hits":{},"joins":{},)"
                     R"("evictions":{}}}}},)",
                     load.queued_images(), load.encoded_images(), load.encoded_tokens(), load.failures(),
                     load.cached_images(), load.cached_bytes(), load.cache_bytes(), load.hits(), load.joins(),
                     load.evictions());
}

std::string_view describe_weights(pb::Replica::Weights source) {
  switch (source) {
    case pb::Replica::FROM_STORAGE:
      return R"("weights":"storage",)";
    case pb::Replica::FROM_SNAPSHOT:
      return R"("weights":"snapshot",)";
    case pb::Replica::FROM_PEER:
      return R"("weights":"peer",)";
    default:
      return R"("weights":null,)";
  }
}

std::string describe_replica(const pb::Replica& replica) {
  const auto& load = replica.load();
  const bool has_model = runs_model(replica.role());
  const bool has_rank = has_model && replica.pid() != 0;
  auto ranks = fmt::format("{}", fmt::join(replica.rank_pids(), ","));
  if (ranks.empty() && has_rank)
    ranks = std::to_string(replica.pid());
  return fmt::format(R"({{"id":{},{}"pid":{},"rank_pids":[{}],"state":"{}",{}"active_requests":{},{})"
                     R"("kv":{{"used_blocks":{},"cached_blocks":{},"total_blocks":{}{}}}}})",
                     replica.id(), replica.host().empty() ? "" : fmt::format(R"("host":{},)", quote(replica.host())),
                     replica.pid(), ranks, state_name(replica.state()),
                     has_model ? describe_weights(replica.weights()) : "", load.active_requests(),
                     load.has_encoder() ? describe_tower(load.encoder()) : "", load.used_blocks(), load.cached_blocks(),
                     load.total_blocks(), is_worker(replica.role()) ? describe_tiers(load) : "");
}

}  // namespace

std::string describe_node(const node_view& node, const replica_counts& wanted) {
  std::vector<std::string> replicas;
  for (const auto* group : {&node.members, &node.expected})
    for (const auto& replica : *group)
      if (replica.id() != 0)
        replicas.push_back(describe_replica(replica));
  const auto model =
      runs_model(node.role) ? fmt::format(R"("model":{},)", node.model ? quote(*node.model) : "null") : "";
  const auto& failure = node.health.last_failure();
  return fmt::format(R"({{"name":{},"kind":{},{}"wanted":{},)"
                     R"("restarts":{},"crash_loop":{},"last_failure":{},"replicas":[{}]}})",
                     quote(node.name), quote(node.kind), model, wanted.contains(node.name) ? wanted.at(node.name) : 0,
                     node.health.restarts(), node.health.crash_loop(), failure.empty() ? "null" : quote(failure),
                     fmt::join(replicas, ","));
}

std::string describe_graph(const pb::GraphSpec& spec, const pb::Topology& topology, const replica_counts& by_hosts) {
  // Each host that a replica spans has counted it.
  auto wanted = by_hosts;
  for (const auto& node : spec.nodes())
    if (const auto hosts = node.worker().parallel().hosts(); hosts > 1)
      wanted[node.name()] /= hosts;
  std::vector<std::string> nodes;
  for (const auto& node : view_graph(spec, topology))
    nodes.push_back(describe_node(node, wanted));
  std::vector<std::string> edges;
  for (const auto& edge : spec.edges())
    edges.push_back(fmt::format(R"({{"from":{},"to":{}}})", quote(edge.from()), quote(edge.to())));
  return fmt::format(R"({{"nodes":[{}],"edges":[{}]}})", fmt::join(nodes, ","), fmt::join(edges, ","));
}

}  // namespace dynamo::openai
