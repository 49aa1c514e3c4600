#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "actors/gateway/frontend/frontend_set.hpp"
#include "actors/gateway/http/responder.hpp"
#include "actors/gateway/openai/call.hpp"
#include "actors/gateway/scaler.hpp"

namespace dynamo::openai {

/// Every route of the gateway.
class routes final : public http::service {
public:
  /// Unless the server listens on `loopback`, the graph routes need the admin key.
  routes(bool loopback, scaler scale);

  /// Until this call, every route but /live gives 503.
  void attach(std::shared_ptr<const frontend_set> frontends);

  void handle(http::request message, const std::shared_ptr<http::responder>& client) override;
  http::response describe(const http::refusal& why) const override;

private:
  /// A request and what is needed to answer it.
  struct visit {
    http::request message;
    const std::shared_ptr<http::responder>& client;
    std::shared_ptr<const frontend_set> frontends;
  };

  void live(visit& current) const;
  void health(visit& current) const;
  void list_models(visit& current) const;
  void show_model(visit& current) const;
  void show_graph(visit& current) const;
  void chat(visit& current) const { generate(current, endpoint::chat); }
  void complete(visit& current) const { generate(current, endpoint::completions); }

  void generate(visit& current, endpoint route) const;
  std::optional<http::response> refuse_non_admin(const visit& current) const;
  std::shared_ptr<const frontend_set> attached() const;
  std::string model_card(const frontend& text_side) const;

  const bool loopback_;
  const scaler scale_;
  const std::int64_t created_seconds_;
  mutable std::mutex mutex_;
  std::shared_ptr<const frontend_set> frontends_;
};

}  // namespace dynamo::openai
