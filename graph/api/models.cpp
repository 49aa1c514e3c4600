#include "graph/api/models.hpp"

#include <optional>
#include <utility>

#include "actors/topology.hpp"
#include "engine/hub/hub.hpp"
#include "engine/hub/settings.hpp"
#include "graph/supervisor/host_plan.hpp"

namespace dynamo {
namespace {

std::optional<model_parts> needed_parts(const pb::Model& model, std::span<const pb::NodeSpec* const> local) {
  std::optional<model_parts> parts;
  for (const auto* node : local) {
    if (node->role() == pb::ROUTER || (is_worker(node->role()) && node->model() != model.key()))
      continue;
    if (computes(*node))
      return model_parts::everything;
    parts = model_parts::text_only;
  }
  return parts;
}

}  // namespace

absl::Status find_models(pb::GraphSpec& graph, std::span<const pb::NodeSpec* const> local, std::stop_token stop) {
  auto options = hub::settings_from_environment();
  options.stop = std::move(stop);
  for (auto& model : *graph.mutable_models()) {
    if (const auto parts = needed_parts(model, local); parts && !model.source().empty()) {
      DYNAMO_ASSIGN_OR_RETURN(const auto found, resolve_model(model.source(), *parts, options));
      model.set_folder(found.folder.string());
    }
  }
  return absl::OkStatus();
}

}  // namespace dynamo
