#include "graph/file/validate.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>

#include "graph/file/external.hpp"
#include "graph/file/models.hpp"
#include "graph/file/packing.hpp"
#include "graph/file/planning.hpp"
#include "graph/file/ranks.hpp"
#include "graph/file/shape.hpp"
#include "graph/file/timing.hpp"

namespace dynamo::graph_file {
namespace {

constexpr std::size_t max_nodes = 256;

absl::Status resolve_nodes(const description& written, resolved_graph& graph) {
  if (written.nodes.size() > max_nodes)
    return invalid("{}: a graph has at most {} nodes", written.nodes[max_nodes].place, max_nodes);
  for (const auto& node : written.nodes) {
    if (written.index_of(node.name).value() != graph.nodes.size())
      return invalid("{}: duplicate node {}", node.place, quote(node.name));
    DYNAMO_ASSIGN_OR_RETURN(auto resolved, resolve_node(node));
    graph.nodes.push_back(std::move(resolved));
  }
  return absl::OkStatus();
}

/// The positions of the nodes along "a -> b -> c".
absl::StatusOr<std::vector<std::size_t>> parse_chain(const description& written, const std::string& chain) {
  const std::vector<std::string> parts = absl::StrSplit(chain, "->");
  std::vector<std::size_t> path;
  for (auto name : parts) {
    absl::StripAsciiWhitespace(&name);
    if (parts.size() < 2 || name.empty())
      return invalid("an edge must be names joined by arrows, such as 'gateway -> router', not {}", quote(chain));
    DYNAMO_ASSIGN_OR_RETURN(const auto index, written.index_of(name));
    path.push_back(index);
  }
  return path;
}

absl::Status resolve_edges(const description& written, resolved_graph& graph) {
  std::map<std::pair<std::size_t, std::size_t>, std::string_view> places;
  for (const auto& chain : written.chains) {
    const auto path = parse_chain(written, chain.text);
    DYNAMO_RETURN_IF_ERROR(located(chain.place, path.status()));
    for (std::size_t i = 1; i < path->size(); ++i) {
      const auto from = (*path)[i - 1];
      const auto to = (*path)[i];
      if (const auto [first, is_new] = places.emplace(std::pair{from, to}, chain.place); !is_new)
        return invalid("{}: duplicate edge {} -> {}, first at {}", chain.place, written.nodes[from].name,
                       written.nodes[to].name, first->second);
      graph.edges.push_back({from, to, chain.place});
    }
  }
  return absl::OkStatus();
}

/// An encode node that leads to no worker embeds texts, if it has a model for that.
absl::Status find_embedders(resolved_graph& graph) {
  const bool has_workers = std::ranges::any_of(graph.nodes, &resolved_node::is_worker);
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    auto& node = graph.nodes[index];
    if (!node.is_encoder())
      continue;
    if (std::ranges::count(graph.edges, index, &resolved_edge::from) == 0 && (node.model || !has_workers))
      node.spec.set_role(pb::EMBEDDER);
    if (node.is_encoder() && node.is_set("served_name"))
      return invalid("{}: an encode node has a served_name only if it embeds texts", node.place_of("served_name"));
    for (const auto* key : {"min_replicas", "max_replicas", "embedding_cache", "kv_lease", "peer_weights", "profile"})
      if (!node.is_encoder() && node.is_set(key))
        return invalid("{}: {} is not for an encode node that embeds texts", node.place_of(key), key);
    if (!node.is_encoder() && node.spec.worker().engine() != pb::NATIVE)
      return invalid("{}: only the native engine embeds texts", node.place_of("engine"));
  }
  return absl::OkStatus();
}

absl::Status check_tls_keys(const resolved_graph& graph) {
  for (const auto& node : graph.nodes)
    if (const auto& access = node.spec.gateway().access(); access.tls_certificate().empty() != access.tls_key().empty())
      return invalid("{}: HTTPS needs both tls_certificate and tls_key",
                     node.place_of(access.tls_key().empty() ? "tls_certificate" : "tls_key"));
  return absl::OkStatus();
}

}  // namespace

const pb::GatewaySettings& resolved_graph::gateway() const {
  return std::ranges::find_if(nodes, &resolved_node::is_gateway)->spec.gateway();
}

pb::GraphSpec resolved_graph::spec() const {
  pb::GraphSpec result;
  result.mutable_models()->Add(models.begin(), models.end());
  if (packing.domain() != pb::Packing::ANYWHERE)
    *result.mutable_packing() = packing;
  const auto gateway = std::ranges::find_if(nodes, &resolved_node::is_gateway);
  for (const auto& node : nodes) {
    auto& added = *result.add_nodes() = node.spec;
    if (added.role() == pb::STAGE) {  // It shares the gateway's tokenizers.
      added.set_snapshot(gateway->spec.snapshot());
      added.set_snapshot_dir(gateway->spec.snapshot_dir());
    }
  }
  for (const auto& edge : edges) {
    auto& added = *result.add_edges();
    added.set_from(nodes[edge.from].spec.name());
    added.set_to(nodes[edge.to].spec.name());
  }
  return result;
}

absl::StatusOr<resolved_graph> validate(const description& written) {
  resolved_graph graph{.place = written.place};
  DYNAMO_RETURN_IF_ERROR(resolve_nodes(written, graph));
  DYNAMO_RETURN_IF_ERROR(resolve_edges(written, graph));
  DYNAMO_RETURN_IF_ERROR(find_embedders(graph));
  DYNAMO_RETURN_IF_ERROR(check_tls_keys(graph));
  DYNAMO_RETURN_IF_ERROR(check_shape(graph));
  DYNAMO_RETURN_IF_ERROR(resolve_models(written.model, graph));
  DYNAMO_RETURN_IF_ERROR(check_routes(graph));
  DYNAMO_RETURN_IF_ERROR(check_external(graph));
  DYNAMO_RETURN_IF_ERROR(resolve_packing(written.topology, graph));
  DYNAMO_RETURN_IF_ERROR(check_timing(graph));
  DYNAMO_RETURN_IF_ERROR(check_ranks(graph));
  DYNAMO_RETURN_IF_ERROR(resolve_planning(graph));
  return graph;
}

}  // namespace dynamo::graph_file
