#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "actors/gateway/frontend/frontend.hpp"
#include "actors/gateway/gateway_node.hpp"
#include "actors/gateway/openai/http_gateway.hpp"
#include "engine/hub/hub.hpp"
#include "graph/api/access.hpp"
#include "graph/supervisor/replica.hpp"
#include "graph/supervisor/supervisor.hpp"

namespace dynamo {
namespace {

std::atomic<bool> can_start_children = false;

const pb::NodeSpec* find_role(const pb::GraphSpec& spec, pb::Role role) {
  const auto found = std::find_if(spec.nodes().begin(), spec.nodes().end(),
                                  [role](const pb::NodeSpec& node) { return node.role() == role; });
  return found == spec.nodes().end() ? nullptr : &*found;
}

absl::StatusOr<std::filesystem::path> find_model(const pb::GraphSpec& spec) {
  if (spec.model().empty())
    return std::filesystem::path{};
  const bool echoes = find_role(spec, pb::DECODE)->worker().engine() == pb::ECHO;
  DYNAMO_ASSIGN_OR_RETURN(auto source,
                          resolve_model(spec.model(), echoes ? model_parts::text_only : model_parts::everything));
  return std::move(source.folder);
}

}  // namespace

/// Members end in the reverse of this order: HTTP, then the replicas, then what the two refer to.
struct server::state {
  explicit state(pb::GraphSpec validated) : spec{std::move(validated)}, keys{find_role(spec, pb::GATEWAY)->gateway()} {}

  absl::Status start() {
    // First, so that a port in use is reported before a long download.
    if (keys.http()) {
      DYNAMO_ASSIGN_OR_RETURN(http, http_gateway::listen(spec, keys));
      url = http->url();
    }
    DYNAMO_ASSIGN_OR_RETURN(const auto folder, find_model(spec));
    replicas = std::make_unique<supervisor>(
        spec, folder, [this, folder](std::shared_ptr<node_context> context) -> absl::StatusOr<any_node> {
          gateway = std::make_shared<gateway_node>(std::move(context), keys.max_sequences());
          DYNAMO_ASSIGN_OR_RETURN(text_side,
                                  frontend::load(folder, keys, find_role(spec, pb::STAGE) != nullptr, *gateway));
          return gateway;
        });
    DYNAMO_ASSIGN_OR_RETURN(const auto version, replicas->await_ready());
    gateway->await_topology(version);
    if (http)
      http->attach(text_side);
    return absl::OkStatus();
  }

  const pb::GraphSpec spec;
  const pb::GatewaySettings& keys;
  std::string url;
  std::once_flag stopped;
  std::shared_ptr<gateway_node> gateway;
  std::shared_ptr<frontend> text_side;
  std::unique_ptr<supervisor> replicas;
  std::unique_ptr<http_gateway> http;
};

server::server(const graph& description) : state_{std::make_unique<state>(api_access::spec(description))} {
  prepare_process();
  if (has_child_processes(state_->spec) && !can_start_children)
    throw error{error_kind::failed, "placement: process needs a call to dynamo::init at the top of main"};
  if (const auto status = state_->start(); !status.ok())
    throw error{error_kind::failed, message_of(status)};
}

server::~server() {
  stop();
}

generation server::generate(const request& what) {
  return api_access::generate(*state_->text_side, state_->gateway, what);
}

std::string server::url() const {
  return state_->url;
}

std::string server::status() const {
  return describe_graph(state_->spec, state_->gateway->topology());
}

void server::stop() {
  std::call_once(state_->stopped, [this] {
    const std::chrono::milliseconds timeout{state_->keys.drain_timeout_ms()};
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    state_->gateway->drain(timeout);
    if (state_->http)
      state_->http->stop(std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now()));
    state_->replicas.reset();
  });
}

absl::Status api_access::can_chat(const server& running) {
  return running.state_->text_side->can_chat();
}

void init(int argc, char** argv) {
  if (argc > 1 && argv[1] == child_flag)
    run_child();
  prepare_process();
  can_start_children = true;
}

}  // namespace dynamo
