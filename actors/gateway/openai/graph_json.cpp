#include "actors/gateway/openai/graph_json.hpp"

#include <absl/strings/ascii.h>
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

std::string describe_site(const pb::Replica& replica) {
  std::vector<std::string> labels;
  for (const auto& label : replica.labels())
    labels.push_back(quote(label.name()) + ":" + quote(label.value()));
  auto text = labels.empty() ? "" : fmt::format(R"("labels":{{{}}},)", fmt::join(labels, ","));
  if (!replica.host().empty())
    text += fmt::format(R"("host":{},)", quote(replica.host()));
  if (const auto& engine = replica.fronted(); replica.has_fronted())
    text += fmt::format(R"("engine":{{"name":"{}","url":{},"version":{},"pid":{},"kv_events":{}}},)",
                        absl::AsciiStrToLower(pb::Engine_Name(engine.engine())), quote(engine.url()),
                        quote(engine.version()), engine.pid() != 0 ? std::to_string(engine.pid()) : "null",
                        engine.has_exact_cache());
  return text;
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
                     replica.id(), describe_site(replica), replica.pid(), ranks, state_name(replica.state()),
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
      has_engine(node.role) ? fmt::format(R"("model":{},)", node.model ? quote(*node.model) : "null") : "";
  const auto& failure = node.health.last_failure();
  return fmt::format(R"({{"name":{},"kind":{},{}"wanted":{},)"
                     R"("restarts":{},"crash_loop":{},"last_failure":{},"replicas":[{}]}})",
                     quote(node.name), quote(node.kind), model, wanted.contains(node.name) ? wanted.at(node.name) : 0,
                     node.health.restarts(), node.health.crash_loop(), failure.empty() ? "null" : quote(failure),
                     fmt::join(replicas, ","));
}

std::string describe_graph(const pb::GraphSpec& spec, const pb::Topology& topology, const replica_counts& wanted) {
  std::vector<std::string> nodes;
  for (const auto& node : view_graph(spec, topology))
    nodes.push_back(describe_node(node, wanted));
  std::vector<std::string> edges;
  for (const auto& edge : spec.edges())
    edges.push_back(fmt::format(R"({{"from":{},"to":{}}})", quote(edge.from()), quote(edge.to())));
  return fmt::format(R"({{"nodes":[{}],"edges":[{}]}})", fmt::join(nodes, ","), fmt::join(edges, ","));
}

}  // namespace dynamo::openai
