#pragma once

#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "actors/gateway/frontend/frontend_set.hpp"
#include "actors/gateway/gateway_node.hpp"
#include "actors/gateway/openai/http_gateway.hpp"
#include "actors/gateway/scaler.hpp"

namespace dynamo {

/// One gateway node of a graph: its actor, the frontends of its models and its HTTP server. Thread-safe.
class gateway_service {
public:
  using scaler = dynamo::scaler;

  /// Binds at once, if the gateway has `http`. `scale` is not called once `stop` has returned.
  static absl::StatusOr<std::unique_ptr<gateway_service>> listen(const pb::GraphSpec& spec, const pb::NodeSpec& gateway,
                                                                 scaler scale, count_reader wanted);

  /// Call it once.
  any_node make_node(std::shared_ptr<node_context> context);

  /// Loads what `commit` needs, and refuses a change that takes a restart. Changes nothing.
  absl::StatusOr<std::shared_ptr<const model_catalog>> prepare(const pb::GraphSpec& with_folders) const;

  /// Opens the API, or switches it to new models and settings; running requests end as they began. After `make_node`.
  void commit(std::shared_ptr<const model_catalog> catalog);

  /// Waits until no request that came before the last `commit` has yet to be submitted. Such a one needs the workers of
  /// the old graph. False if the deadline or a stop comes first.
  bool await_earlier_requests(time_point deadline, const std::stop_token& stop) const;

  /// By the model's name in the API; an empty name means the first. Keep `node()` for as long as it is in use. Until it
  /// is let go, it counts as a request that has yet to be submitted.
  absl::StatusOr<std::shared_ptr<const frontend>> text_side(std::string_view model) const;

  /// Null before `make_node`.
  std::shared_ptr<gateway_node> node() const;

  /// Empty without `http`.
  std::string url() const;

  /// The body of `GET /v1/graph`.
  std::string status() const;

  /// Closes admission, also to requests that wait for their images, drains, and stops HTTP. After a `commit`, the actor
  /// must still be running.
  void stop();

private:
  gateway_service(pb::GraphSpec spec, pb::NodeSpec gateway);
  std::shared_ptr<const frontend_set> committed() const;

  const pb::GraphSpec first_spec_;
  const pb::NodeSpec first_gateway_;
  std::once_flag stopped_;

  mutable std::mutex mutex_;
  std::shared_ptr<gateway_node> node_;
  std::shared_ptr<const frontend_set> frontends_;
  std::vector<std::weak_ptr<const frontend>> replaced_;  // A request holds its own until it is submitted.
  count_reader wanted_;
  std::unique_ptr<http_gateway> http_;  // Last, so that it stops before the node goes.
};

}  // namespace dynamo
