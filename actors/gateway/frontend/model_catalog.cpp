#include "actors/gateway/frontend/model_catalog.hpp"

#include <algorithm>
#include <set>

#include "actors/gateway/access/tenant_directory.hpp"
#include "actors/gateway/activity/span_exporter.hpp"
#include "actors/gateway/frontend/text_model.hpp"
#include "actors/gateway/frontend/trace_recorder.hpp"
#include "actors/topology.hpp"

namespace dynamo {
namespace {

std::vector<const pb::NodeSpec*> nodes_behind(const pb::GraphSpec& spec, const std::string& gateway) {
  std::set<std::string> reached{gateway};
  for (std::size_t known = 0; std::exchange(known, reached.size()) != reached.size();)
    for (const auto& edge : spec.edges())
      if (reached.contains(edge.from()))
        reached.insert(edge.to());
  std::vector<const pb::NodeSpec*> nodes;
  for (const auto& node : spec.nodes())
    if (reached.contains(node.name()))
      nodes.push_back(&node);
  return nodes;
}

absl::StatusOr<std::shared_ptr<const text_model>> text_of(const pb::Model& model, bool is_external,
                                                          const pb::NodeSpec& gateway, const model_catalog* previous) {
  if (previous != nullptr)
    for (const auto& known : previous->entries)
      if (known.model.folder() == model.folder() && known.model.chat_template() == model.chat_template() &&
          known.model.tool_parser() == model.tool_parser() && known.text->is_external == is_external)
        return known.text;
  const auto calls =
      model.tool_parser() > 0 ? std::optional{static_cast<tool_format>(model.tool_parser() - 1)} : std::nullopt;
  return text_model::load(model.folder(), model.chat_template(), {gateway.snapshot(), gateway.snapshot_dir()},
                          is_external, calls);
}

/// Those whose settings have not changed go on from `previous`, with their counts.
absl::Status open_services(model_catalog& catalog, const model_catalog* previous) {
  const auto& now = catalog.settings;
  const auto& before = previous != nullptr ? previous->settings : now;
  if (previous != nullptr && before.access().api_keys() == now.access().api_keys() &&
      before.access().api_keys_env() == now.access().api_keys_env()) {
    catalog.tenants = previous->tenants;
  } else {
    DYNAMO_ASSIGN_OR_RETURN(catalog.tenants, tenant_directory::open(now.access()));
  }
  if (previous != nullptr && before.record_trace() == now.record_trace()) {
    catalog.recorder = previous->recorder;
  } else if (!now.record_trace().empty()) {
    DYNAMO_ASSIGN_OR_RETURN(catalog.recorder, trace_recorder::open(now.record_trace()));
  }
  if (previous != nullptr && before.traces().SerializeAsString() == now.traces().SerializeAsString())
    catalog.spans = previous->spans;
  else if (!now.traces().endpoint().empty())
    catalog.spans = std::make_shared<span_exporter>(now.traces());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const model_catalog>> model_catalog::load(const pb::GraphSpec& spec,
                                                                         const pb::NodeSpec& gateway,
                                                                         const model_catalog* previous) {
  const auto nodes = nodes_behind(spec, gateway.name());
  model_catalog catalog{
      .spec = spec,
      .settings = gateway.gateway(),
      .has_stages = std::ranges::any_of(nodes, [](const auto* node) { return node->role() == pb::STAGE; }),
  };
  for (const auto& model : spec.models()) {
    const auto generates = [&](const auto* node) { return node->role() == pb::DECODE && node->model() == model.key(); };
    const auto worker = std::ranges::find_if(nodes, generates);
    if (worker == nodes.end())
      continue;
    DYNAMO_ASSIGN_OR_RETURN(auto text, text_of(model, (*worker)->worker().has_external(), gateway, previous));
    catalog.entries.push_back({model, std::move(text)});
  }
  for (const auto* node : nodes) {
    if (!takes_jobs(node->role()))
      continue;
    const auto known = std::ranges::find(catalog.media, node->model(), &media_model::name);
    (known != catalog.media.end()
         ? *known
         : catalog.media.emplace_back(media_model{.name = node->model(), .role = node->role()}))
        .nodes.insert(node->name());
  }
  if (catalog.entries.empty() && catalog.media.empty())
    return invalid("no edges lead from the gateway '{}' to a decode worker", gateway.name());
  DYNAMO_RETURN_IF_ERROR(open_services(catalog, previous));
  return std::make_shared<const model_catalog>(std::move(catalog));
}

}  // namespace dynamo
