#include "graph/file/validate.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>

#include "graph/file/shape.hpp"
#include "text/utf8.hpp"

namespace dynamo::graph_file {
namespace {

constexpr std::size_t max_nodes = 256;

bool is_gateway(const resolved_node& node) {
  return node.spec.role() == pb::GATEWAY;
}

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

/// The folder that the setting names, or else its text, which the model loader takes for a hub name.
std::string model_source(const setting& model) {
  return find_path(model).value_or(expand_home(model.text)).string();
}

/// The one model of the graph as the user wrote it, or null. The graph's `model` is the default of its workers.
absl::StatusOr<const setting*> choose_model(const description& written, const resolved_graph& graph) {
  const setting* chosen = nullptr;
  if (written.model) {
    DYNAMO_RETURN_IF_ERROR(read_value(*written.model, one_line).status());
    const auto inherits = [](const resolved_node& node) { return node.is_worker() && !node.model; };
    if (!written.model->text.empty() && std::ranges::any_of(graph.nodes, inherits))
      chosen = &*written.model;
  }
  for (const auto& node : graph.nodes) {
    if (!node.model)
      continue;
    DYNAMO_RETURN_IF_ERROR(read_value(*node.model, one_line).status());
    if (node.model->text.empty())
      return invalid("{}: model has no value", node.model->place);
    if (chosen == nullptr)
      chosen = &*node.model;
    else if (model_source(*chosen) != model_source(*node.model))
      return invalid("{}: the model {} differs from {} ({}), and this version serves one model in a graph",
                     node.model->place, quote(node.model->text), quote(chosen->text), chosen->place);
  }
  return chosen;
}

absl::Status resolve_model(const description& written, resolved_graph& graph) {
  DYNAMO_ASSIGN_OR_RETURN(const auto* model, choose_model(written, graph));
  if (model != nullptr) {
    graph.model = model_source(*model);
    if (!is_utf8(graph.model))
      return invalid("{}: the path {} is not UTF-8", model->place, quote(graph.model));
  }
  for (const auto& node : graph.nodes) {
    if (model == nullptr && node.is_worker() && node.spec.worker().engine() != pb::ECHO)
      return invalid("{}: the node {} needs a model; give a hub name or a folder with 'model:' or --model", node.place,
                     quote(node.spec.name()));
  }
  auto& gateway = *std::ranges::find_if(graph.nodes, is_gateway);
  auto& served_name = std::ranges::find(gateway.keys, "served_name", &resolved_key::name)->content.text;
  if (served_name.empty())
    served_name = model != nullptr ? model->text : "echo";
  gateway.spec.mutable_gateway()->set_served_name(served_name);
  return absl::OkStatus();
}

}  // namespace

const pb::GatewaySettings& resolved_graph::gateway() const {
  return std::ranges::find_if(nodes, is_gateway)->spec.gateway();
}

pb::GraphSpec resolved_graph::spec() const {
  pb::GraphSpec result;
  result.set_model(model);
  for (const auto& node : nodes)
    *result.add_nodes() = node.spec;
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
  DYNAMO_RETURN_IF_ERROR(check_shape(graph));
  DYNAMO_RETURN_IF_ERROR(resolve_model(written, graph));
  return graph;
}

}  // namespace dynamo::graph_file
