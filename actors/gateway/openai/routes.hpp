#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "actors/gateway/openai/graph_routes.hpp"

namespace dynamo::openai {

/// Every route of the gateway.
class routes final : public http::service {
public:
  /// The arguments are for the `graph_routes`.
  routes(bool loopback, scaler scale, count_reader wanted);

  /// Until the first call, every route but /live gives 503.
  void attach(std::shared_ptr<const frontend_set> frontends);

  void handle(http::request message, const std::shared_ptr<http::responder>& client) override;
  http::response describe(const http::refusal& why, const http::request& so_far) const override;

private:
  void live(visit& current) const;
  void health(visit& current) const;
  void show_metrics(visit& current) const;
  void show_models(visit& current) const;
  void show_graph(visit& current) const { current.reply(graph_.show(current)); }
  void scale_node(visit& current) const { current.reply(graph_.scale(current)); }
  void chat(visit& current) const;
  void complete(visit& current) const;

  std::shared_ptr<const frontend_set> attached() const;
  std::string model_card(const std::string& name, std::uint32_t context_tokens) const;

  const graph_routes graph_;
  const std::int64_t created_seconds_;
  mutable std::mutex mutex_;
  std::shared_ptr<const frontend_set> frontends_;
};

}  // namespace dynamo::openai
