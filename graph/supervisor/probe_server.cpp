#include "graph/supervisor/probe_server.hpp"

#include <utility>

#include "actors/gateway/http/listener.hpp"
#include "actors/gateway/openai/wire.hpp"

namespace dynamo {

absl::StatusOr<std::shared_ptr<probe_server>> probe_server::start(const std::string& host, std::uint16_t port) {
  DYNAMO_ASSIGN_OR_RETURN(auto bound, http::listen_on(host, port));
  auto result = std::make_shared<probe_server>();
  const http::limits bounds{.max_body_bytes = 1024, .idle_timeout = std::chrono::seconds{10}};
  DYNAMO_ASSIGN_OR_RETURN(result->transport_, http::server::start(std::move(bound.socket), bounds, *result));
  return result;
}

void probe_server::handle(http::request message, const std::shared_ptr<http::responder>& client) {
  if (message.path == "/live")
    client->reply(openai::json_response(R"({"status":"live"})"));
  else if (message.path != "/health")
    client->reply(openai::error_response(404, "this port has only /live and /health"));
  else if (is_ready_)
    client->reply(openai::json_response(R"({"status":"healthy"})"));
  else
    client->reply(openai::error_response(503, "a node of this host has no replica that is ready"));
}

http::response probe_server::describe(const http::refusal& why, const http::request& /*so_far*/) const {
  return openai::error_response(why.status, why.message);
}

}  // namespace dynamo
