#include "actors/gateway/openai/http_gateway.hpp"

#include <fmt/format.h>

#include <vector>

#include "actors/gateway/http/listener.hpp"
#include "actors/gateway/http/server.hpp"
#include "actors/gateway/openai/routes.hpp"
#include "actors/gateway/openai/wire.hpp"
#include "actors/topology.hpp"

namespace dynamo {
namespace {

using openai::quote;

std::string_view state_name(pb::Replica::State state) {
  if (state == pb::Replica::STARTING)
    return "starting";
  return state == pb::Replica::READY ? "ready" : "draining";
}

std::string describe_replica(const pb::Replica& replica) {
  const auto& load = replica.load();
  return fmt::format(R"({{"id":{},"pid":{},"rank_pids":[{}],"state":"{}","active_requests":{},)"
                     R"("kv":{{"used_blocks":{},"cached_blocks":{},"total_blocks":{}}}}})",
                     replica.id(), replica.pid(), is_worker(replica.role()) ? std::to_string(replica.pid()) : "",
                     state_name(replica.state()), load.active_requests(), load.used_blocks(), load.cached_blocks(),
                     load.total_blocks());
}

std::string describe_node(const pb::NodeSpec& node, const pb::Topology& topology) {
  std::vector<std::string> replicas;
  for (const auto& replica : topology.replicas())
    if (replica.node() == node.name())
      replicas.push_back(describe_replica(replica));
  return fmt::format(R"({{"name":{},"kind":{},"replicas":[{}]}})", quote(node.name()), quote(node.kind()),
                     fmt::join(replicas, ","));
}

}  // namespace

std::string describe_graph(const pb::GraphSpec& spec, const pb::Topology& topology) {
  std::vector<std::string> nodes;
  for (const auto& node : spec.nodes())
    nodes.push_back(describe_node(node, topology));
  std::vector<std::string> edges;
  for (const auto& edge : spec.edges())
    edges.push_back(fmt::format(R"({{"from":{},"to":{}}})", quote(edge.from()), quote(edge.to())));
  return fmt::format(R"({{"nodes":[{}],"edges":[{}]}})", fmt::join(nodes, ","), fmt::join(edges, ","));
}

struct http_gateway::state {
  state(const http::listener& bound, scaler scale) : url{bound.url}, api{bound.loopback, std::move(scale)} {}

  std::string url;
  openai::routes api;
  std::unique_ptr<http::server> transport;  // Last, so that it stops before the routes go.
};

absl::StatusOr<std::unique_ptr<http_gateway>> http_gateway::listen(const pb::GatewaySettings& options, scaler scale) {
  DYNAMO_ASSIGN_OR_RETURN(auto bound, http::listen_on(options.host(), options.port()));
  auto parts = std::make_unique<state>(bound, std::move(scale));
  const http::limits bounds{options.max_body_bytes(), std::chrono::milliseconds{options.idle_timeout_ms()}};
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
