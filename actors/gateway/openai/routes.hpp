#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "actors/gateway/openai/gate.hpp"
#include "actors/gateway/openai/graph_routes.hpp"

namespace dynamo::openai {

/// Every route of the gateway.
class routes final : public http::service {
public:
  /// `loopback` says whether only this machine can reach the server. The rest are for the `graph_routes`.
  routes(bool loopback, scaler scale, count_reader wanted);

  /// Until the first call, every route but /live and the static files gives 503.
  void attach(std::shared_ptr<const frontend_set> frontends);

  void handle(http::request message, const std::shared_ptr<http::responder>& client) override;
  std::optional<http::refusal> screen(const http::request& so_far) const override;
  http::response describe(const http::refusal& why, const http::request& so_far) const override;

private:
  struct route {
    std::string_view method;
    std::string_view path;  // One that ends in a slash is a prefix.
    audience users;
    std::function<void(visit&)> answer;

    bool has_path(std::string_view asked) const {
      return path.ends_with('/') ? asked.starts_with(path) : asked == path;
    }
  };

  std::shared_ptr<const frontend_set> attached() const;
  reply_stamp stamp_for(const http::request& message, const frontend_set* frontends) const;
  http::response answer_unrouted(const visit& current) const;

  const bool loopback_;
  const graph_routes graph_;
  const std::vector<route> table_;
  const std::shared_ptr<task_thread> spare_thread_;
  mutable std::mutex mutex_;
  std::shared_ptr<const frontend_set> frontends_;
};

}  // namespace dynamo::openai
