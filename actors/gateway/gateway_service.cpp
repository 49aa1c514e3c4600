#include "actors/gateway/gateway_service.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "actors/gateway/openai/graph_json.hpp"

namespace dynamo {
namespace {

/// The listener is set up once.
absl::Status check_same_listener(const pb::NodeSpec& running, const pb::NodeSpec& wanted) {
  const auto& before = running.gateway();
  const auto& after = wanted.gateway();
  for (const auto& [key, same] :
       {std::pair{"http", before.http() == after.http()},
        {"host", before.host() == after.host()},
        {"port", before.port() == after.port()},
        {"tls_certificate", before.access().tls_certificate() == after.access().tls_certificate()},
        {"tls_key", before.access().tls_key() == after.access().tls_key()},
        {"max_body", before.max_body_bytes() == after.max_body_bytes()},
        {"idle_timeout", before.idle_timeout_ms() == after.idle_timeout_ms()}}) {
    if (!same)
      return make_error(absl::StatusCode::kFailedPrecondition, "a change of {}.{} needs a restart", running.name(),
                        key);
  }
  return absl::OkStatus();
}

}  // namespace

gateway_service::gateway_service(pb::GraphSpec spec, pb::NodeSpec gateway)
    : first_spec_{std::move(spec)}, first_gateway_{std::move(gateway)} {}

absl::StatusOr<std::unique_ptr<gateway_service>> gateway_service::listen(const pb::GraphSpec& spec,
                                                                         const pb::NodeSpec& gateway, scaler scale,
                                                                         count_reader wanted) {
  std::unique_ptr<gateway_service> service{new gateway_service{spec, gateway}};
  service->wanted_ = wanted;
  if (gateway.gateway().http()) {
    DYNAMO_ASSIGN_OR_RETURN(service->http_,
                            http_gateway::listen(gateway.gateway(), std::move(scale), std::move(wanted)));
  }
  return service;
}

any_node gateway_service::make_node(std::shared_ptr<node_context> context) {
  const std::scoped_lock lock{mutex_};
  DYNAMO_ASSERT(node_ == nullptr);
  node_ = std::make_shared<gateway_node>(std::move(context), first_gateway_.gateway());
  return node_;
}

absl::StatusOr<std::shared_ptr<const model_catalog>> gateway_service::prepare(const pb::GraphSpec& with_folders) const {
  const auto& nodes = with_folders.nodes();
  const auto own = std::find_if(nodes.begin(), nodes.end(), [&](const pb::NodeSpec& each) {
    return each.name() == first_gateway_.name() && each.role() == pb::GATEWAY;
  });
  if (own == nodes.end())
    return make_error(absl::StatusCode::kFailedPrecondition, "removing or renaming the gateway '{}' needs a restart",
                      first_gateway_.name());
  DYNAMO_RETURN_IF_ERROR(check_same_listener(first_gateway_, *own));
  const auto current = committed();
  return model_catalog::load(with_folders, *own, current ? &current->catalog() : nullptr);
}

void gateway_service::commit(std::shared_ptr<const model_catalog> catalog) {
  const std::scoped_lock lock{mutex_};
  DYNAMO_ASSERT(node_ != nullptr);
  node_->configure(catalog->settings);
  if (frontends_)
    replaced_.assign(frontends_->all().begin(), frontends_->all().end());
  frontends_ = std::make_shared<const frontend_set>(std::move(catalog), *node_, frontends_.get());
  if (http_)
    http_->attach(frontends_);
}

bool gateway_service::await_earlier_requests(time_point deadline, const std::stop_token& stop) const {
  std::unique_lock lock{mutex_};
  const auto replaced = replaced_;
  lock.unlock();
  const auto are_gone = [&] { return std::ranges::all_of(replaced, [](const auto& each) { return each.expired(); }); };
  while (!are_gone() && !stop.stop_requested() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  return are_gone();
}

absl::StatusOr<std::shared_ptr<const frontend>> gateway_service::text_side(std::string_view model) const {
  const auto current = committed();
  if (!current)
    return absl::UnavailableError("the server is still loading its model");
  DYNAMO_ASSIGN_OR_RETURN(const auto found, current->find(model));
  return std::shared_ptr<const frontend>{current, found.get()};
}

std::shared_ptr<gateway_node> gateway_service::node() const {
  const std::scoped_lock lock{mutex_};
  return node_;
}

std::string gateway_service::url() const {
  return http_ ? http_->url() : "";
}

std::string gateway_service::status() const {
  const auto current = committed();
  const auto actor = node();
  return openai::describe_graph(current ? current->catalog().spec : first_spec_,
                                actor ? actor->topology() : pb::Topology{}, wanted_());
}

void gateway_service::stop() {
  std::call_once(stopped_, [this] {
    const auto current = committed();
    const std::chrono::milliseconds timeout{current ? current->catalog().settings.drain_timeout_ms() : 0};
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    if (current) {
      current->stop_loading_images();
      node()->drain(timeout);
    }
    if (http_)
      http_->stop(std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now()));
  });
}

std::shared_ptr<const frontend_set> gateway_service::committed() const {
  const std::scoped_lock lock{mutex_};
  return frontends_;
}

}  // namespace dynamo
