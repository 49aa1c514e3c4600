#include "actors/gateway/frontend/frontend_set.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "actors/gateway/access/tenant_directory.hpp"
#include "actors/gateway/frontend/image_loader.hpp"
#include "actors/gateway/frontend/speculator.hpp"
#include "actors/gateway/metrics/graph_series.hpp"
#include "actors/gateway/metrics/model_meters.hpp"

namespace dynamo {
namespace {

/// Dynamo's label for every name that is not served.
constexpr const char* unknown_model = "unknown_model";

std::string products_of(pb::Role role, std::string_view conjunction) {
  return role == pb::EMBEDDER ? "embeddings" : fmt::format("images {} videos", conjunction);
}

}  // namespace

frontend_set::frontend_set(std::shared_ptr<const model_catalog> catalog, dispatcher& graph,
                           const frontend_set* previous)
    : catalog_{std::move(catalog)},
      graph_{graph},
      gateway_meters_{previous != nullptr ? previous->gateway_meters_
                                          : std::make_shared<metrics::gateway_meters>(graph)},
      speculator_{previous != nullptr ? previous->speculator_ : std::make_shared<speculator>(graph)},
      image_loader_{previous != nullptr ? previous->image_loader_ : std::make_shared<image_loader>()} {
  const auto add_meters = [&](const std::string& name) {
    const bool is_known = previous != nullptr && previous->model_meters_.contains(name);
    return model_meters_[name] =
               is_known ? previous->model_meters_.at(name) : std::make_shared<metrics::model_meters>(name);
  };
  add_meters(unknown_model);
  for (const auto& each : catalog_->media)
    if (each.role == pb::EMBEDDER)
      add_meters(each.name);
  for (const auto& entry : catalog_->entries)
    frontends_.push_back(std::make_shared<const frontend>(
        *catalog_, entry, request_meters{add_meters(entry.model.name()), gateway_meters_, catalog_->spans}, speculator_,
        image_loader_, graph));
}

absl::StatusOr<std::shared_ptr<const frontend>> frontend_set::find(std::string_view name) const {
  std::vector<std::string_view> served;
  for (const auto& each : frontends_) {
    if (name.empty() || name == each->name())
      return each;
    served.emplace_back(each->name());
  }
  const auto other =
      served.empty() ? catalog_->media.begin() : std::ranges::find(catalog_->media, name, &media_model::name);
  if (other != catalog_->media.end())
    return blame("model", make_error(absl::StatusCode::kNotFound, "{} makes only {}",
                                     served.empty() ? "this server" : "the model " + excerpt(name),
                                     products_of(other->role, "and")));
  return blame("model", make_error(absl::StatusCode::kNotFound, "the model {} does not exist; this server has '{}'",
                                   excerpt(name), fmt::join(served, "', '")));
}

absl::StatusOr<media_model> frontend_set::find_media(std::string_view name, pb::Role role) const {
  std::vector<std::string_view> served;
  for (const auto& each : catalog_->media) {
    if (each.role != role)
      continue;
    if (name.empty() || name == each.name)
      return each;
    served.emplace_back(each.name);
  }
  if (served.empty())
    return blame("model", make_error(absl::StatusCode::kNotFound, "this server makes no {}, as its graph has no {}",
                                     products_of(role, "or"),
                                     role == pb::EMBEDDER ? "encode node for texts" : "diffusion node"));
  return blame("model", make_error(absl::StatusCode::kNotFound, "no model {} makes {} here; this server has '{}'",
                                   excerpt(name), products_of(role, "or"), fmt::join(served, "', '")));
}

absl::Status frontend_set::can_serve() const {
  absl::Status first_reason;
  for (const auto& each : frontends_) {
    auto status = each->can_serve();
    if (status.ok())
      return status;
    first_reason.Update(status);
  }
  for (const auto& each : catalog_->media) {
    auto status = each.is_served(topology(), /*or_soon=*/false);
    if (status.ok())
      return status;
    first_reason.Update(status);
  }
  return first_reason;
}

request_meters frontend_set::meters_of(const std::string& model) const {
  return {model_meters_.at(model_meters_.contains(model) ? model : unknown_model), gateway_meters_, catalog_->spans};
}

void frontend_set::count_refusal(const std::string& model, const request_origin& origin,
                                 const absl::Status& why) const {
  const auto now = std::chrono::steady_clock::now();
  request_account{meters_of(model), origin, now}.finish(why, now);
}

void frontend_set::stop_loading_images() const {
  image_loader_->stop();
}

std::string frontend_set::scrape() const {
  metrics::exposition out;
  for (const auto& [name, meters] : model_meters_)
    meters->expose_outcomes(out);
  for (const auto& entry : catalog_->entries) {
    model_meters_.at(entry.model.name())->expose_traffic(out);
    out.gauge("dynamo_frontend_model_ready", "1 while a request for a model would be served at once",
              {{"model", entry.model.name()}}, graph_.can_serve(entry.model.key()).ok() ? 1 : 0);
  }
  out.gauge("dynamo_frontend_disconnected_clients", "HTTP clients that have left before the end of their reply", {},
            gateway_meters_->disconnected_clients);
  if (catalog_->tenants)
    catalog_->tenants->expose(out);
  metrics::expose_graph(out, catalog_->spec, topology(), *gateway_meters_);
  return out.text();
}

}  // namespace dynamo
