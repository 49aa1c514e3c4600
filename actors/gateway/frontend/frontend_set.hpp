#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "actors/gateway/frontend/frontend.hpp"
#include "actors/gateway/frontend/model_catalog.hpp"

namespace dynamo {

/// A catalog in use: one frontend for each of its models. It never changes, so a request sees one version of the graph.
class frontend_set {
public:
  /// `graph` must live as long as `frontend` says. Counts go on from those of `previous`, which may be null.
  frontend_set(std::shared_ptr<const model_catalog> catalog, dispatcher& graph, const frontend_set* previous);

  /// By its name in the API; an empty name means the first. A kNotFound lists those that are served.
  absl::StatusOr<std::shared_ptr<const frontend>> find(std::string_view name) const;

  /// The same among the models of the nodes of a role that takes jobs.
  absl::StatusOr<media_model> find_media(std::string_view name, pb::Role role) const;
  void at_media_desk(std::function<void(media_desk&)> task) const { graph_.at_media_desk(std::move(task)); }

  const std::vector<std::shared_ptr<const frontend>>& all() const { return frontends_; }

  /// OK if some model has a usable path now, or else why the first has none.
  absl::Status can_serve() const;

  /// Where the requests for the model of this name are counted, which is one place for all that are not served.
  request_meters meters_of(const std::string& model) const;

  /// Counts and logs a request that never reached `submit`.
  void count_refusal(const std::string& model, const request_origin& origin, const absl::Status& why) const;

  /// Fails the requests that wait for their images and all later ones, also those of the sets before this one.
  void stop_loading_images() const;

  /// The body of `GET /metrics`.
  std::string scrape() const;

  const model_catalog& catalog() const { return *catalog_; }
  const dispatcher& graph() const { return graph_; }
  metrics::gateway_meters& meters() const { return *gateway_meters_; }
  pb::Topology topology() const { return graph_.topology(); }

private:
  std::shared_ptr<const model_catalog> catalog_;
  dispatcher& graph_;
  std::shared_ptr<metrics::gateway_meters> gateway_meters_;
  std::shared_ptr<speculator> speculator_;
  std::map<std::string, std::shared_ptr<metrics::model_meters>> model_meters_;  // By name.
  std::vector<std::shared_ptr<const frontend>> frontends_;
  std::shared_ptr<image_loader> image_loader_;
};

}  // namespace dynamo
