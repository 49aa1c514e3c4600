#include <nlohmann/json.hpp>

#include "graph/render/deployment.hpp"
#include "graph/render/yaml_text.hpp"

namespace dynamo::render {
namespace {

using graph_file::is_among;
using graph_file::setting;

absl::StatusOr<std::string> portable_value(const setting& written, const graph_file::resolved_node* node) {
  const bool is_ours = node != nullptr && node->spec.role() != pb::STAGE;
  if (is_ours && is_among(written.key, {"chat_template", "profile"}))
    return node->key(written.key).content.text;
  const bool is_path = is_ours && is_among(written.key, {"snapshot_dir", "disk_cache_dir", "record_trace", "api_keys",
                                                         "tls_certificate", "tls_key"});
  const bool is_folder = written.key == "model" && graph_file::find_path(written);
  if ((is_path || is_folder) && !written.text.empty() && !written.text.starts_with('/'))
    return invalid(
        "{}: {} is the relative path {}, which means nothing in a pod; give the path that it has there, "
        "and mount it with --volume",
        written.place, written.key, graph_file::quote(written.text));
  return written.text;
}

}  // namespace

absl::StatusOr<std::string> portable_graph(const graph_file::description& written,
                                           const graph_file::resolved_graph& graph) {
  json file{{"version", 1}};
  for (const auto& top : {written.model, written.topology}) {
    if (top) {
      DYNAMO_ASSIGN_OR_RETURN(file[top->key], portable_value(*top, nullptr));
    }
  }
  for (std::size_t index = 0; index < written.nodes.size(); ++index) {
    for (const auto& each : written.nodes[index].settings) {
      DYNAMO_ASSIGN_OR_RETURN(file["nodes"][written.nodes[index].name][each.key],
                              portable_value(each, &graph.nodes[index]));
    }
  }
  for (const auto& chain : written.chains)
    file["edges"].push_back(chain.text);
  return yaml_text(file);
}

}  // namespace dynamo::render
