#include "graph/api/models.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "actors/topology.hpp"
#include "engine/hub/hub.hpp"
#include "engine/hub/settings.hpp"
#include "graph/supervisor/host_plan.hpp"

namespace dynamo {
namespace {

std::optional<model_parts> needed_parts(const pb::Model& model, std::span<const pb::NodeSpec* const> local,
                                        bool in_cluster) {
  std::optional<model_parts> parts;
  for (const auto* node : local) {
    if (node->role() == pb::ROUTER || (has_engine(node->role()) && node->model() != model.key()))
      continue;
    if (in_cluster && streams_weights(*node))
      continue;
    if (computes(*node))
      return model_parts::everything;
    parts = model_parts::text_only;
  }
  return parts;
}

bool runs_here(const pb::Model& model, std::span<const pb::NodeSpec* const> local) {
  return std::ranges::any_of(local, [&](const auto* node) { return computes(*node) && node->model() == model.key(); });
}

}  // namespace

absl::Status find_models(pb::GraphSpec& graph, std::span<const pb::NodeSpec* const> local, bool in_cluster,
                         std::stop_token stop) {
  auto options = hub::settings_from_environment();
  options.stop = std::move(stop);
  for (auto& model : *graph.mutable_models()) {
    if (model.source().empty())
      continue;
    if (const auto parts = needed_parts(model, local, in_cluster)) {
      DYNAMO_ASSIGN_OR_RETURN(const auto found, resolve_model(model.source(), *parts, options));
      model.set_folder(found.folder.string());
    } else if (runs_here(model, local)) {
      auto offline = options;
      offline.offline = true;
      const auto found = resolve_model(model.source(), model_parts::text_only, offline);
      if (absl::IsInvalidArgument(found.status()))
        return found.status();
      model.set_folder(found.value_or(model_source{}).folder.string());
    }
  }
  return absl::OkStatus();
}

}  // namespace dynamo
