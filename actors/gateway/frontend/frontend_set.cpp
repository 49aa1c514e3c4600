#include "actors/gateway/frontend/frontend_set.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "actors/gateway/frontend/image_loader.hpp"
#include "actors/gateway/frontend/speculator.hpp"
#include "actors/gateway/metrics/graph_series.hpp"
#include "actors/gateway/metrics/model_meters.hpp"

namespace dynamo {
namespace {

/// Dynamo's label for every name that is not served.
constexpr const char* unknown_model = "unknown_model";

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
  for (const auto& entry : catalog_->entries)
    frontends_.push_back(std::make_shared<const frontend>(
        *catalog_, entry, request_meters{add_meters(entry.model.name()), gateway_meters_}, speculator_, image_loader_,
        graph));
}

absl::StatusOr<std::shared_ptr<const frontend>> frontend_set::find(std::string_view name) const {
  std::vector<std::string_view> served;
  for (const auto& each : frontends_) {
    if (name.empty() || name == each->name())
      return each;
    served.emplace_back(each->name());
  }
  if (served.empty() || std::ranges::count(catalog_->media, name, &media_model::name) > 0)
    return blame("model", make_error(absl::StatusCode::kNotFound, "{} makes only images and videos",
                                     served.empty() ? "this server" : "the model " + excerpt(name)));
  return blame("model", make_error(absl::StatusCode::kNotFound, "the model {} does not exist; this server has '{}'",
                                   excerpt(name), fmt::join(served, "', '")));
}

absl::StatusOr<media_model> frontend_set::find_media(std::string_view name) const {
  std::vector<std::string_view> served;
  for (const auto& each : catalog_->media) {
    if (name.empty() || name == each.name)
      return each;
    served.emplace_back(each.name);
  }
  if (served.empty())
    return blame("model",
                 absl::NotFoundError("this server makes no images or videos, as its graph has no diffusion node"));
  return blame("model",
               make_error(absl::StatusCode::kNotFound, "no model {} makes images or videos here; this server has '{}'",
                          excerpt(name), fmt::join(served, "', '")));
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

void frontend_set::count_refusal(const frontend* text_side, const request_origin& origin,
                                 const absl::Status& why) const {
  const auto now = std::chrono::steady_clock::now();
  const auto& model = model_meters_.at(text_side != nullptr ? text_side->name() : unknown_model);
  request_account{{model, gateway_meters_}, origin, now}.finish(why, now);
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
  metrics::expose_graph(out, catalog_->spec, topology(), *gateway_meters_);
  return out.text();
}

}  // namespace dynamo
