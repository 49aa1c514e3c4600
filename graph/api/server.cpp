#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "actors/gateway/gateway_service.hpp"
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

/// Members end in the reverse of this order: the replicas, then the gateway that one of them refers to.
struct server::state {
  explicit state(pb::GraphSpec validated) : spec{std::move(validated)} {}

  absl::Status start() {
    const auto fixed = [](const std::string&, std::uint32_t) {
      return absl::FailedPreconditionError("this graph's replicas are fixed");
    };
    // First, so that a port in use is reported before a long download.
    DYNAMO_ASSIGN_OR_RETURN(gateway, gateway_service::listen(spec, *find_role(spec, pb::GATEWAY), fixed));
    DYNAMO_ASSIGN_OR_RETURN(const auto folder, find_model(spec));
    spec.mutable_models(0)->set_folder(folder);
    DYNAMO_ASSIGN_OR_RETURN(auto catalog, gateway->prepare(spec));
    replicas = std::make_unique<supervisor>(spec, folder,
                                            [this](std::shared_ptr<node_context> context) -> absl::StatusOr<any_node> {
                                              return gateway->make_node(std::move(context));
                                            });
    DYNAMO_ASSIGN_OR_RETURN(const auto count, replicas->await_ready());
    gateway->node()->await([count](const topology& members) {
      return std::cmp_greater_equal(
          std::ranges::count(members.proto().replicas(), pb::Replica::READY, &pb::Replica::state), count);
    });
    gateway->commit(std::move(catalog));
    DYNAMO_ASSIGN_OR_RETURN(text_side, gateway->text_side(""));
    return absl::OkStatus();
  }

  pb::GraphSpec spec;
  std::once_flag stopped;
  std::unique_ptr<gateway_service> gateway;
  std::shared_ptr<const frontend> text_side;
  std::unique_ptr<supervisor> replicas;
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
  return api_access::generate(*state_->text_side, state_->gateway->node(), what);
}

std::string server::url() const {
  return state_->gateway->url();
}

std::string server::status() const {
  return state_->gateway->status();
}

void server::stop() {
  std::call_once(state_->stopped, [this] {
    state_->gateway->stop();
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
