#include "graph/cli/report.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "base/shell.hpp"

namespace dynamo::cli {
namespace {

using graph_file::resolved_graph;
using graph_file::resolved_node;

/// "decode, 2 processes".
std::string summary_of(const resolved_node& node) {
  const bool is_process = node.spec.placement() == pb::PROCESS;
  if (node.spec.replicas() == 1)
    return fmt::format("{}, 1 {}", node.spec.kind(), is_process ? "process" : "thread");
  return fmt::format("{}, {} {}", node.spec.kind(), node.spec.replicas(), is_process ? "processes" : "threads");
}

/// Those that hold a whole file are only mentioned.
std::string brief_value(std::string_view key, const std::string& text) {
  if (key == "command" && !shell_words(text)->empty())  // It may hold a key.
    return graph_file::printable(shell_words(text).value().front()) + " ...";
  if (key == "profile")
    return text.empty() ? "none" : "given";
  return key == "chat_template" ? "replaced" : graph_file::printable(text);
}

/// The keys that the user set. A stage's are left out, since they may be secrets.
std::string choices_of(const resolved_node& node, bool with_model) {
  std::string text;
  for (const auto& [name, content, place] : node.keys) {
    const bool shows_model = ((with_model && node.is_worker()) || node.takes_jobs()) && name == "served_name";
    if ((place || shows_model) && node.spec.role() != pb::STAGE &&
        (name == "topology" || !graph_file::is_common_key(name)))
      text += fmt::format(", {} {}", name, brief_value(name, content.text));
  }
  return text;
}

/// "Model: org/name", with the name in the API if that differs.
std::string line_of(const pb::Model& model) {
  const auto source = model.source().empty() ? "none" : graph_file::printable(model.source());
  if (model.name() == model.source())
    return fmt::format("Model: {}\n", source);
  return fmt::format("Model: {}, served as {}\n", source, graph_file::printable(model.name()));
}

json source_of(const pb::Model& model) {
  return model.source().empty() ? json{} : json(model.source());
}

json json_of(const graph_file::value& content) {
  if (content.type == graph_file::value_type::real)
    return content.real;
  if (content.type == graph_file::value_type::number)
    return content.number;
  if (content.type == graph_file::value_type::boolean)
    return content.number != 0;
  return content.text;
}

}  // namespace

std::string graph_as_text(const resolved_graph& graph) {
  std::size_t width = 0;
  for (const auto& node : graph.nodes)
    width = std::max(width, node.spec.name().size());
  std::string text;
  for (const auto& model : graph.models)
    text += line_of(model);
  text += "Nodes:\n";
  for (const auto& node : graph.nodes)
    text += fmt::format("  {:{}}  {}{}\n", node.spec.name(), width, summary_of(node),
                        choices_of(node, graph.models.size() > 1));
  text += "Edges:";
  std::optional<std::size_t> chain_end;
  for (const auto& edge : graph.edges) {
    if (edge.from != chain_end)
      text += "\n  " + graph.nodes[edge.from].spec.name();
    text += " -> " + graph.nodes[edge.to].spec.name();
    chain_end = edge.to;
  }
  return text + "\n";
}

std::string graph_as_dot(const resolved_graph& graph) {
  std::string text = "digraph dynamo {\n  rankdir=LR;\n  node [shape=box];\n";
  for (const auto& node : graph.nodes)
    text += fmt::format("  \"{0}\" [label=\"{0}\\n{1}\"];\n", node.spec.name(), summary_of(node));
  for (const auto& edge : graph.edges)
    text += fmt::format("  \"{}\" -> \"{}\";\n", graph.nodes[edge.from].spec.name(), graph.nodes[edge.to].spec.name());
  const auto planner = std::ranges::find(graph.nodes, pb::PLANNER, [](const auto& node) { return node.spec.role(); });
  for (const auto& node : graph.nodes)
    if (planner != graph.nodes.end() && node.runs_model())
      text += fmt::format("  \"{}\" -> \"{}\" [style=dotted, label=\"{} to {}\"];\n", planner->spec.name(),
                          node.spec.name(), node.spec.min_replicas(), node.spec.max_replicas());
  return text + "}\n";
}

std::string graph_as_json(const resolved_graph& graph) {
  auto nodes = json::array();
  for (const auto& node : graph.nodes) {
    auto keys = json::object();
    for (const auto& key : node.keys)
      keys[key.name] = json_of(key.content);
    nodes.push_back({{"name", node.spec.name()}, {"kind", node.spec.kind()}, {"settings", std::move(keys)}});
  }
  auto edges = json::array();
  for (const auto& edge : graph.edges)
    edges.push_back({{"from", graph.nodes[edge.from].spec.name()}, {"to", graph.nodes[edge.to].spec.name()}});
  auto models = json::array();
  for (const auto& model : graph.models)
    models.push_back({{"name", model.name()}, {"source", source_of(model)}});
  const json report{{"model", graph.models.empty() ? json{} : source_of(graph.models.front())},
                    {"models", std::move(models)},
                    {"nodes", std::move(nodes)},
                    {"edges", std::move(edges)}};
  return dump_json(report) + "\n";
}

std::string job_curl_line(std::string_view url, const graph_file::resolved_graph& graph) {
  const bool paints = std::ranges::any_of(graph.nodes, &resolved_node::is_diffusion);
  return fmt::format("curl {} -H 'Content-Type: application/json' -d {}",
                     shell_word(fmt::format("{}/v1/{}", url, paints ? "images/generations" : "embeddings")),
                     shell_word(fmt::format(R"({{"{}":"A lighthouse at dusk"}})", paints ? "prompt" : "input")));
}

std::string curl_line(std::string_view url, std::string_view served_name, bool chat) {
  json body{{"model", served_name}};
  if (chat)
    body["messages"].push_back({{"role", "user"}, {"content", "Hello"}});
  else
    body["prompt"] = "Once upon a time";
  body["max_tokens"] = 64;
  return fmt::format("curl {} -H 'Content-Type: application/json' -d {}",
                     shell_word(fmt::format("{}/v1/{}completions", url, chat ? "chat/" : "")),
                     shell_word(dump_json(body)));
}

}  // namespace dynamo::cli
