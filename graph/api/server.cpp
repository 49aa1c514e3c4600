#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

#include "actors/gateway/frontend/frontend.hpp"
#include "actors/gateway/gateway_service.hpp"
#include "graph/api/access.hpp"
#include "graph/api/models.hpp"
#include "graph/file/keys.hpp"
#include "graph/supervisor/child_main.hpp"
#include "graph/supervisor/gpus.hpp"
#include "graph/supervisor/probe_server.hpp"
#include "graph/supervisor/replica.hpp"
#include "graph/supervisor/supervisor.hpp"

namespace dynamo {
namespace {

using node_list = std::vector<const pb::NodeSpec*>;
using catalog_list = std::vector<std::shared_ptr<const model_catalog>>;

/// For each wait on the gateways. Past it a graph goes ahead, since a few requests may fail but none hangs.
constexpr std::chrono::seconds gateway_patience{30};

std::atomic<bool> can_start_children = false;

void require(const absl::Status& status, error_kind kind) {
  if (!status.ok())
    throw error{kind, message_of(status)};
}

template <class T>
T require(absl::StatusOr<T> result, error_kind kind) {
  require(result.status(), kind);
  return *std::move(result);
}

node_list runnable_nodes(const pb::GraphSpec& spec, const cluster_options& where) {
  auto local = require(local_nodes(spec, where.only), error_kind::bad_graph);
  if (!can_start_children && std::ranges::count(local, pb::PROCESS, &pb::NodeSpec::placement) > 0)
    throw error{error_kind::failed, "placement: process needs a call to dynamo::init at the top of main"};
  const bool is_planned = std::ranges::any_of(spec.nodes(), [](const pb::NodeSpec& node) {
    return node.role() == pb::PLANNER && !node.planner().advise_only();
  });
  for (const auto& node : spec.nodes())
    if (hosts_of(node) > 1 && is_planned && !where.is_on_kubernetes())
      throw error{
          error_kind::bad_graph,
          fmt::format(
              "the replicas of {} span hosts, which a planner can scale only on Kubernetes; give it advise_only",
              node.name())};
  for (const auto* node : local)
    if (hosts_of(*node) > 1 && where.discovery.empty())
      throw error{error_kind::bad_graph,
                  fmt::format("the replicas of {} span {} hosts, which find one another only with --discovery",
                              node->name(), hosts_of(*node))};
  return local;
}

host_plan plan_with_devices(const pb::GraphSpec& spec, const node_list& local) {
  auto plan = plan_host(spec, local);
  require(settle_devices(plan, count_gpus, can_start_children, static_cast<int>(visible_gpus().size())),
          error_kind::failed);
  return plan;
}

std::uint64_t link_timeout_ms(const pb::GraphSpec& spec, const cluster_options& where) {
  std::uint64_t longest = 0;
  for (const auto& node : spec.nodes())
    longest = std::max(longest, node.heartbeat_timeout_ms());
  return where.discovery.empty() ? 0 : longest;
}

pb::Network network_for(const pb::GraphSpec& spec, const cluster_options& where) {
  auto chosen = choose_network(where);
  const auto kind = absl::IsInvalidArgument(chosen.status()) ? error_kind::bad_graph : error_kind::failed;
  auto network = require(std::move(chosen), kind);
  network.set_link_timeout_ms(link_timeout_ms(spec, where));
  return network;
}

}  // namespace

struct server::state {
  struct gateway {
    std::string name;
    std::unique_ptr<gateway_service> service;
  };

  explicit state(const cluster& options)
      : where{.only = options.only,
              .discovery = options.discovery,
              .advertise = options.advertise,
              .certificates = options.certificates.string(),
              .insecure = options.insecure,
              .labels = options.labels,
              .probe_port = options.probe_port} {}

  void start(pb::GraphSpec spec) {
    const auto local = runnable_nodes(spec, where);
    network = network_for(spec, where);
    plan_with_devices(spec, local);  // It may refuse, which should not wait for a download.
    if (where.probe_port != 0)
      probes = require(probe_server::start(network.host(), where.probe_port), error_kind::failed);
    // First, so that a port in use is reported before a long download.
    const scaler set_count = [this](const std::string& node, std::uint32_t count) { return scale(node, count); };
    const count_reader wanted = [this] { return replicas->counts(); };
    for (const auto* node : local)
      if (node->role() == pb::GATEWAY)
        gateways.push_back(
            {node->name(), require(gateway_service::listen(spec, *node, set_count, wanted), error_kind::failed)});
    require(find_models(spec, local, !where.discovery.empty(), stopping.get_token()), error_kind::failed);

    const auto make_gateway = [this](const std::string& name, std::shared_ptr<node_context> context) {
      return std::ranges::find(gateways, name, &gateway::name)->service->make_node(std::move(context));
    };
    const auto on_readiness = [this](bool ready) {
      if (probes)
        probes->set_ready(ready);
    };
    replicas = require(supervisor::create(where, network, make_gateway, on_readiness), error_kind::failed);
    require(replicas->begin_trial(plan_with_devices(spec, local)), error_kind::failed);
    const auto catalogs = prepare(spec, error_kind::failed);
    const auto started = require(replicas->await_trial(), error_kind::failed);
    // The graph opens as a whole, so that the first requests do not all land on the quickest worker.
    replicas->commit();
    await_gateways(started, pb::Replica::READY);
    adopt(spec, catalogs);
    for (const auto& each : gateways)
      if (gateways.size() > 1 && !each.service->url().empty())
        spdlog::info("{} listens on {}", each.name, each.service->url());
  }

  void reload(pb::GraphSpec spec) {
    const std::lock_guard one_at_a_time{reloading};
    require_running();
    const auto local = runnable_nodes(spec, where);
    check_same_gateways(local);
    require(find_models(spec, local, !where.discovery.empty(), stopping.get_token()), error_kind::failed);
    const auto catalogs = prepare(spec, error_kind::bad_graph);
    require(replicas->begin_trial(plan_with_devices(spec, local)), error_kind::bad_graph);
    const auto started = require(replicas->await_trial(), error_kind::failed);
    // A model enters the API once its workers are in sight, and leaves it before they drain.
    await_gateways(started, pb::Replica::STARTING);
    require_running();
    adopt(spec, catalogs);
    await_earlier_requests();
    replicas->commit();
    await_gateways(started, pb::Replica::READY);
    if (const auto wanted = link_timeout_ms(spec, where); wanted != network.link_timeout_ms())
      spdlog::warn(
          "the longest heartbeat_timeout is now {}ms, but the links of this host's main process keep {}ms until it is "
          "restarted",
          wanted, network.link_timeout_ms());
  }

  absl::Status scale(const std::string& node, std::uint32_t count) {
    const std::lock_guard lock{mutex};
    const auto found = nodes.find(node);
    if (found == nodes.end())
      return make_error(absl::StatusCode::kNotFound, "the graph has no node {}", graph_file::quote(node));
    if (found->second.role() == pb::GATEWAY)
      return invalid("the node '{}' is a gateway, which has one replica", node);
    if (found->second.role() == pb::PLANNER && count > 1)
      return invalid("the node '{}' is a planner, which has 1 replica, or 0 to turn it off", node);
    if (const auto limit = replica_limit(found->second); count > limit)
      return invalid("replicas must be from 0 to {}{}", limit,
                     limit < graph_file::max_replicas ? ", one for each of the node's urls" : "");
    if (stopping.stop_requested())
      return absl::FailedPreconditionError("the server is shutting down");
    return replicas->scale(node, count);
  }

  void stop() {
    stopping.request_stop();
    replicas->begin_stop();
    const std::lock_guard no_reload{reloading};
    std::vector<std::jthread> draining;
    draining.reserve(gateways.size());
    for (const auto& each : gateways)
      draining.emplace_back([&each] { each.service->stop(); });
    draining.clear();
    replicas->finish_stop();
  }

  void require_running() const {
    if (stopping.stop_requested())
      throw error{error_kind::unavailable, "the server is shutting down"};
  }

  gateway_service& first_gateway() const {
    if (gateways.empty())
      throw error{error_kind::unavailable, "this host runs no gateway"};
    return *gateways.front().service;
  }

  void check_same_gateways(const node_list& local) const {
    std::vector<std::string> names;
    for (const auto* node : local)
      if (node->role() == pb::GATEWAY)
        names.push_back(node->name());
    for (const auto& each : gateways)
      if (std::erase(names, each.name) == 0)
        throw error{error_kind::bad_graph, fmt::format("removing the gateway '{}' takes a restart", each.name)};
    if (!names.empty())
      throw error{error_kind::bad_graph, fmt::format("adding the gateway '{}' takes a restart", names.front())};
  }

  catalog_list prepare(const pb::GraphSpec& spec, error_kind refusal) const {
    catalog_list catalogs;
    for (const auto& each : gateways) {
      auto catalog = each.service->prepare(spec);
      const auto kind = absl::IsFailedPrecondition(catalog.status()) ? refusal : error_kind::failed;
      catalogs.push_back(require(std::move(catalog), kind));
    }
    return catalogs;
  }

  void adopt(const pb::GraphSpec& spec, const catalog_list& catalogs) {
    {
      const std::lock_guard lock{mutex};
      nodes.clear();
      for (const auto& node : spec.nodes())
        nodes[node.name()] = node;
    }
    for (std::size_t i = 0; i < gateways.size(); ++i)
      gateways[i].service->commit(catalogs[i]);
  }

  /// Until each gateway has seen those of `ids` that still live reach that state.
  void await_gateways(const std::vector<replica_id>& ids, pb::Replica::State least) const {
    const auto all_seen = [&](const topology& seen) {
      return std::ranges::all_of(ids, [&](replica_id id) {
        const auto* replica = seen.find(id);
        return (replica != nullptr && replica->state() >= least) || !replicas->is_alive(id);
      });
    };
    const auto deadline = std::chrono::steady_clock::now() + gateway_patience;
    for (const auto& each : gateways)
      if (!each.service->node()->await(all_seen, deadline, stopping.get_token()) && !stopping.stop_requested())
        spdlog::warn("{} has not seen all the new replicas within {}s, and goes on without them", each.name,
                     gateway_patience.count());
  }

  void await_earlier_requests() const {
    const auto deadline = std::chrono::steady_clock::now() + gateway_patience;
    for (const auto& each : gateways)
      if (!each.service->await_earlier_requests(deadline, stopping.get_token()) && !stopping.stop_requested())
        spdlog::warn("{} is still preparing a request for the old graph after {}s, and it may fail", each.name,
                     gateway_patience.count());
  }

  const cluster_options where;
  pb::Network network;
  std::once_flag stopped;
  std::stop_source stopping;
  std::mutex reloading;
  std::mutex mutex;  // Guards `nodes`.
  std::map<std::string, pb::NodeSpec> nodes;
  std::shared_ptr<probe_server> probes;
  std::vector<gateway> gateways;
  std::unique_ptr<supervisor> replicas;  // Ends first, since its threads make the gateways' nodes.
};

server::server(const graph& description) : server{description, cluster{}} {}

server::server(const graph& description, const cluster& options) : state_{std::make_unique<state>(options)} {
  auto spec = api_access::spec(description);
  prepare_process();
  state_->start(std::move(spec));
}

server::~server() {
  stop();
}

generation server::generate(const request& what) {
  const auto& gateway = state_->first_gateway();
  const auto text_side = require(gateway.text_side(what.model), error_kind::bad_request);
  return api_access::generate(*text_side, gateway.node(), what);
}

std::string server::url() const {
  return state_->gateways.empty() ? "" : state_->first_gateway().url();
}

std::string server::status() const {
  return state_->first_gateway().status();
}

void server::scale(const std::string& node, unsigned replicas) {
  const auto status = state_->scale(node, replicas);
  require(status, absl::IsFailedPrecondition(status) ? error_kind::unavailable : error_kind::bad_request);
}

void server::reload(const graph& description) {
  try {
    state_->reload(api_access::spec(description));
  } catch (const error&) {
    state_->require_running();  // Whatever a stop has cut short, the stop is the cause.
    throw;
  }
}

void server::stop() {
  std::call_once(state_->stopped, [this] { state_->stop(); });
}

absl::Status api_access::can_chat(const server& running) {
  DYNAMO_ASSIGN_OR_RETURN(const auto text_side, running.state_->first_gateway().text_side(""));
  return text_side->can_chat();
}

absl::StatusOr<api_access::token_side> api_access::token_side_of(const server& running) {
  const auto& gateway = running.state_->first_gateway();
  DYNAMO_ASSIGN_OR_RETURN(const auto text_side, gateway.text_side(""));
  return token_side{gateway.node(), static_cast<int>(text_side->context_tokens()), text_side->image_processor()};
}

void init(int argc, char** argv) {
  if (argc > 1 && argv[1] == child_flag)
    run_child();
  prepare_process();
  can_start_children = true;
}

}  // namespace dynamo
