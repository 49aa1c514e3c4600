#include "actors/gateway/openai/http_gateway.hpp"

#include "actors/gateway/http/listener.hpp"
#include "actors/gateway/http/server.hpp"
#include "actors/gateway/openai/routes.hpp"

namespace dynamo {

struct http_gateway::state {
  state(const http::listener& bound, scaler scale, count_reader wanted)
      : url{bound.url}, api{bound.loopback, std::move(scale), std::move(wanted)} {}

  std::string url;
  openai::routes api;
  std::unique_ptr<http::server> transport;  // Last, so that it stops before the routes go.
};

absl::StatusOr<std::unique_ptr<http_gateway>> http_gateway::listen(const pb::GatewaySettings& options, scaler scale,
                                                                   count_reader wanted) {
  DYNAMO_ASSIGN_OR_RETURN(auto bound, http::listen_on(options.host(), options.port()));
  http::limits bounds{options.max_body_bytes(), std::chrono::milliseconds{options.idle_timeout_ms()}};
  if (const auto& access = options.access(); !access.tls_certificate().empty()) {
    DYNAMO_ASSIGN_OR_RETURN(bounds.tls, http::tls_identity::load(access.tls_certificate(), access.tls_key()));
    bound.url.replace(0, bound.url.find(':'), "https");
  }
  auto parts = std::make_unique<state>(bound, std::move(scale), std::move(wanted));
  DYNAMO_ASSIGN_OR_RETURN(parts->transport, http::server::start(std::move(bound.socket), bounds, parts->api));
  return std::unique_ptr<http_gateway>{new http_gateway{std::move(parts)}};
}

http_gateway::http_gateway(std::unique_ptr<state> parts) : state_{std::move(parts)} {}

http_gateway::~http_gateway() = default;

void http_gateway::attach(std::shared_ptr<const frontend_set> frontends) {
  state_->api.attach(std::move(frontends));
}

std::string http_gateway::url() const {
  return state_->url;
}

void http_gateway::stop(std::chrono::milliseconds flush_time) {
  state_->transport->stop(flush_time);
}

}  // namespace dynamo
