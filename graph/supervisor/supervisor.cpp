#include "graph/supervisor/supervisor.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "graph/file/keys.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

/// Every replica reads each directory, so the more there are, the more changes are gathered into one.
constexpr std::chrono::microseconds pause_for_each_replica{50};

/// Workers look for their weights among the hosts that are known when they start, so discovery gets this long to list
/// them.
constexpr std::chrono::seconds listing_patience{1};

}  // namespace

absl::StatusOr<std::unique_ptr<supervisor>> supervisor::create(const cluster_options& cluster,
                                                               const pb::Network& network, gateway_factory make_gateway,
                                                               std::function<void(bool)> on_readiness) {
  DYNAMO_ASSIGN_OR_RETURN(auto host, actor_host::create(network));
  auto result = std::make_unique<supervisor>(network.host());
  auto* self = result.get();
  self->self_ = host->describe();
  self->labels_ = cluster.labels;
  self->on_readiness_ = std::move(on_readiness);
  if (cluster.is_on_kubernetes()) {
    DYNAMO_ASSIGN_OR_RETURN(self->pod_, kube::read_pod(cluster.discovery));
  }
  if (!cluster.discovery.empty()) {
    DYNAMO_RETURN_IF_ERROR(host->listen());
    const auto listener = [self](std::vector<pb::Host> others) { self->on_hosts(std::move(others)); };
    DYNAMO_ASSIGN_OR_RETURN(self->discovery_, join_cluster(cluster, listener));
    self->in_cluster_ = true;
  }
  const auto make_resident = [self, make_gateway = std::move(make_gateway)](const pb::Launch& launch,
                                                                            std::shared_ptr<node_context> context) {
    if (launch.node().role() == pb::PLANNER)
      return self->make_planner(launch, std::move(context));
    return make_gateway(launch.node().name(), std::move(context));
  };
  self->runner_.emplace(std::move(host), network, cluster.labels, make_resident, [self](replica_event event) {
    const std::lock_guard lock{self->mutex_};
    self->events_.push_back(std::move(event));
    self->wake_.notify_one();
  });
  self->thread_ = std::thread{&supervisor::run, self};
  return result;
}

supervisor::supervisor(std::string address) : address_{std::move(address)}, wanted_{host_cores::detect(), random_id} {}

supervisor::~supervisor() {
  finish_stop();
}

absl::Status supervisor::begin_trial(host_plan plan) {
  std::unique_lock lock{mutex_};
  const auto seeks = [](const node_plan& planned) { return streams_weights(planned.recipe.node()); };
  if (in_cluster_ && std::ranges::any_of(plan.nodes, seeks))
    stepped_.wait_for(lock, listing_patience, [this] { return knows_hosts_; });
  mark_changed();
  for (auto& planned : plan.nodes) {
    const auto& node = planned.recipe.node();
    if (pod_ && kube::workload_of(pod_->graph, node))
      planned.replicas = 1;  // Each has a pod of its own.
    if (pod_ && !workloads_ && (node.role() == pb::GATEWAY || node.role() == pb::PLANNER))
      workloads_ = std::make_unique<kube::workload_counts>(*pod_, [this] {
        const std::lock_guard polled{mutex_};
        mark_changed();
      });
  }
  tried_ = plan;
  return wanted_.begin_trial(std::move(plan));
}

absl::StatusOr<std::vector<replica_id>> supervisor::await_trial() {
  std::unique_lock lock{mutex_};
  stepped_.wait(lock, [this] { return wanted_.trial_outcome().has_value(); });
  DYNAMO_RETURN_IF_ERROR(*wanted_.trial_outcome());
  return wanted_.on_trial();
}

void supervisor::commit() {
  const std::lock_guard lock{mutex_};
  wanted_.commit();
  graph_ = std::exchange(tried_, {});
  cluster_.expect_models(graph_.models);
  cluster_.expect_nodes(graph_.names);
  if (workloads_)
    workloads_->set_graph(graph_.all_nodes);
  log_mismatches();
  mark_changed();
}

bool supervisor::is_alive(replica_id id) {
  const std::lock_guard lock{mutex_};
  return wanted_.is_alive(id);
}

absl::Status supervisor::scale(const std::string& node, std::uint32_t replicas) {
  const std::lock_guard lock{mutex_};
  if (const auto outcome = workloads_ ? workloads_->scale(node, replicas) : std::nullopt)
    return *outcome;
  if (!wanted_.scale(node, replicas) && !cluster_.runs(node))
    return make_error(absl::StatusCode::kFailedPrecondition, "no host is known to run the node '{}'", node);
  give_order(node, replicas);
  return absl::OkStatus();
}

void supervisor::give_order(const std::string& node, std::uint32_t replicas, const cluster_view::shares& by_host) {
  if (in_cluster_) {
    const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
    cluster_.order(node, replicas, random_id(), since_epoch / std::chrono::microseconds{1}, by_host);
    ordered_ = true;
  }
  mark_changed();
}

std::map<std::string, std::uint32_t> supervisor::counts() {
  const std::lock_guard lock{mutex_};
  return all_counts();
}

replica_counts supervisor::all_counts() const {
  auto counts = cluster_.add_counts(wanted_.counts());
  for (const auto& node : graph_.all_nodes)
    if (const auto found = counts.find(node.name()); found != counts.end())
      found->second /= hosts_of(node);  // Each host that a replica spans has counted it.
  for (const auto& [node, count] : workloads_ ? workloads_->counts() : replica_counts{})
    counts[node] = count;
  return counts;
}

void supervisor::add_labels(std::vector<pb::Replica>& members) const {
  auto all = discovery_ ? discovery_->labels() : host_labels{};
  for (const auto& [name, value] : labels_)
    if (!value.starts_with('@'))
      all[name] = value;
  for (auto& member : members) {
    for (const auto& [name, value] : all) {
      auto& label = *member.add_labels();
      label.set_name(name);
      label.set_value(value);
    }
  }
}

void supervisor::begin_stop() {
  const std::lock_guard lock{mutex_};
  wanted_.stop();
  mark_changed();
}

void supervisor::finish_stop() {
  if (!thread_.joinable())
    return;
  {
    std::unique_lock lock{mutex_};
    wanted_.stop();
    if (in_cluster_) {
      wanted_.drain_all();
      mark_changed();
      stepped_.wait(lock, [this] { return wanted_.only_gateways_live(); });
    }
    finished_ = true;
    wake_.notify_one();
  }
  thread_.join();
}

void supervisor::run() {
  std::unique_lock lock{mutex_};
  while (!finished_) {
    const auto now = std::chrono::steady_clock::now();
    for (const auto& event : std::exchange(events_, {}))
      handle(event, now);
    for (const auto& event : runner_->check_pulses(now))
      handle(event, now);
    const auto step_due = std::max(quiet_until_, changed_ ? now : wanted_.next_step());
    if (step_due <= now)
      reconcile(lock, now);
    else
      wake_.wait_until(lock, std::min(step_due, runner_->next_check()));
  }
  auto workloads = std::move(workloads_);
  lock.unlock();
  workloads.reset();
  discovery_.reset();
  runner_.reset();
}

void supervisor::handle(const replica_event& event, time_point now) {
  runner_->observe(event);
  if (event.partnership != 0)
    wanted_.on_partnered(event.from, event.partnership);
  switch (event.message.body_case()) {
    case pb::ToSupervisor::kStarted:
      wanted_.on_started(event.message.started());
      break;
    case pb::ToSupervisor::kReady:
      wanted_.on_ready(event.from, now);
      break;
    case pb::ToSupervisor::kFailed:
      wanted_.on_failed(event.from, from_proto(event.message.failed()), now);
      break;
    case pb::ToSupervisor::kTerminated:
      wanted_.on_terminated(event.from, now);
      break;
    case pb::ToSupervisor::kDrained:
      wanted_.on_drained(event.from);
      break;
    case pb::ToSupervisor::kCard:
      break;
    case pb::ToSupervisor::kListening:
    case pb::ToSupervisor::kAlive:
    case pb::ToSupervisor::BODY_NOT_SET:
      return;
  }
  changed_ = true;
}

void supervisor::reconcile(std::unique_lock<std::mutex>& lock, time_point now) {
  changed_ = false;
  auto actions = wanted_.step(now);
  for (auto& order : actions.launch) {
    const auto id = order.id();
    order.set_peers_may_have_weights(in_cluster_ || wanted_.has_weights(order.node().model()));
    lock.unlock();
    const auto pid = runner_->launch(std::move(order), now);
    lock.lock();
    if (pid.ok()) {
      wanted_.on_spawned(id, *pid);
    } else {
      wanted_.on_failed(id, pid.status(), now);
      changed_ = true;
    }
  }

  for (const auto& event : runner_->meet(cluster_.others(), now))
    handle(event, now);

  auto [members, local] = wanted_.view();
  const auto pause = pause_for_each_replica * (members.size() + local.expected_size());
  on_readiness_(knows_hosts_ && wanted_.serves());
  add_labels(members);
  runner_->list(std::move(members), local);
  const auto shares = runner_->shares();
  std::optional<pb::Host> record;
  if (discovery_) {
    auto bytes = local.SerializeAsString();
    auto counts = wanted_.counts();
    for (const auto& share : shares)
      share.AppendToString(&bytes);
    if (std::exchange(ordered_, false) || bytes != announced_ || counts != announced_counts_) {
      record = cluster_.record(address_, local, counts);
      record->mutable_shares()->Add(shares.begin(), shares.end());
    }
    announced_ = std::move(bytes);
    announced_counts_ = std::move(counts);
  }
  auto directory = cluster_.merge(std::move(local));
  if (workloads_)
    missing_.add_to(directory, graph_.all_nodes, workloads_->counts(), graph_.is_planned, now);
  stepped_.notify_all();

  lock.unlock();
  if (auto bytes = directory.SerializeAsString(); bytes != published_) {
    published_ = std::move(bytes);
    runner_->publish(directory);
  }
  if (record)
    discovery_->announce(*record);
  for (const auto id : actions.end)
    runner_->end(id, now);
  quiet_until_ = std::chrono::steady_clock::now() + pause;
  lock.lock();
  changed_ = changed_ || runner_->shares().size() != shares.size();
}

void supervisor::on_hosts(std::vector<pb::Host> others) {
  const std::lock_guard lock{mutex_};
  for (const auto& order : cluster_.update(std::move(others))) {
    const auto share = order.shares().find(self_.id());
    if (share != order.shares().end() || order.shares().empty())
      wanted_.scale(order.node(),
                    std::min(order.shares().empty() ? order.replicas() : share->second, graph_file::max_replicas));
  }
  knows_hosts_ = true;
  stepped_.notify_all();
  log_mismatches();
  mark_changed();
}

void supervisor::log_mismatches() {
  for (const auto& line : cluster_.new_mismatches())
    spdlog::error("{}", line);
  for (const auto& line : cluster_.new_strangers())
    spdlog::warn("{}", line);
}

void supervisor::mark_changed() {
  changed_ = true;
  wake_.notify_one();
}

}  // namespace dynamo
