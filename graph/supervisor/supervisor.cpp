#include "graph/supervisor/supervisor.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "graph/supervisor/cores.hpp"
#include "graph/supervisor/replica.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::seconds exit_grace{2};

bool computes(const pb::NodeSpec& node) {
  return is_worker(node.role()) && node.worker().engine() == pb::NATIVE;
}

bool moves_kv(const pb::GraphSpec& graph, const pb::NodeSpec& node) {
  for (const auto& sender : graph.nodes())
    for (const auto& edge : graph.edges())
      if (sender.role() == pb::PREFILL && edge.from() == sender.name() &&
          (edge.from() == node.name() || edge.to() == node.name()))
        return true;
  return false;
}

std::vector<pb::Launch> plan_launches(const pb::GraphSpec& graph, const std::string& model_folder) {
  std::vector<pb::Launch> launches;
  std::vector<int> wanted_threads;
  for (const auto& node : graph.nodes()) {
    for (unsigned copy = 0; copy < node.replicas(); ++copy) {
      auto& launch = launches.emplace_back();
      launch.set_id(random_id());
      *launch.mutable_node() = node;
      *launch.mutable_models() = graph.models();
      launch.mutable_models(0)->set_folder(model_folder);
      launch.set_moves_kv(moves_kv(graph, node));
      if (computes(node))
        wanted_threads.push_back(static_cast<int>(node.worker().threads()));
    }
  }
  const auto shares = share_cores(host_cores::detect(), wanted_threads);
  auto share = shares.begin();
  for (auto& launch : launches) {
    if (!computes(launch.node()))
      continue;
    launch.set_threads(share->threads);
    launch.mutable_cores()->Assign(share->cores.begin(), share->cores.end());
    launch.set_may_spin(share->may_spin);
    ++share;
  }
  return launches;
}

}  // namespace

bool has_child_processes(const pb::GraphSpec& graph) {
  return std::any_of(graph.nodes().begin(), graph.nodes().end(),
                     [](const pb::NodeSpec& node) { return node.placement() == pb::PROCESS; });
}

supervisor::supervisor(pb::GraphSpec graph, const std::string& model_folder, actor_host::node_factory make_gateway)
    : graph_{std::move(graph)}, make_gateway_{std::move(make_gateway)}, host_{*actor_host::create({})} {
  for (auto& planned : plan_launches(graph_, model_folder))
    replicas_.push_back({.launch = std::move(planned)});
  thread_ = std::thread{[this] { run(); }};
}

supervisor::~supervisor() {
  {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

absl::StatusOr<std::uint64_t> supervisor::await_ready() {
  return outcome_.get();
}

void supervisor::run() {
  if (const auto status = has_child_processes(graph_) ? host_->listen() : absl::OkStatus(); !status.ok()) {
    ready_.set_value(status);
    return;
  }
  for (auto& planned : replicas_)
    launch(planned);
  while (const auto news = next_event())
    if (phase_ != phase::failed)
      handle(*news);
  end_replicas();
}

void supervisor::launch(replica& added) {
  const actor_host::event_sink report = [this, id = added.launch.id()](pb::ToSupervisor message) {
    const std::lock_guard lock{mutex_};
    events_.push_back({id, std::move(message)});
    wake_.notify_one();
  };
  if (added.launch.node().placement() == pb::THREAD) {
    added.loader =
        std::jthread{[this, order = added.launch, report] { start_replica(*host_, order, report, make_gateway_); }};
  } else if (auto child = child_process::start(added.launch, report); child.ok()) {
    added.process = *std::move(child);
  } else {
    pb::ToSupervisor failure;
    *failure.mutable_failed() = to_proto(child.status());
    report(std::move(failure));
  }
}

std::optional<supervisor::event> supervisor::next_event() {
  std::unique_lock lock{mutex_};
  const auto first_due = std::ranges::min_element(replicas_, {}, &replica::drained);
  if (!wake_.wait_until(lock, first_due->drained, [this] { return stopping_ || !events_.empty(); })) {
    event due{.from = first_due->launch.id()};
    *due.message.mutable_failed() = to_proto(absl::CancelledError("it was told to terminate, and has drained"));
    return due;
  }
  if (stopping_)
    return std::nullopt;
  auto news = std::move(events_.front());
  events_.pop_front();
  return news;
}

void supervisor::handle(const event& news) {
  const auto sender = std::ranges::find(replicas_, news.from, [](const replica& each) { return each.launch.id(); });
  if (sender == replicas_.end())
    return;
  switch (news.message.body_case()) {
    case pb::ToSupervisor::kListening:
      sender->address = news.message.listening();
      break;
    case pb::ToSupervisor::kStarted:
      sender->record = news.message.started();
      if (std::ranges::all_of(replicas_, [](const replica& each) { return each.record.has_value(); }))
        publish();
      break;
    case pb::ToSupervisor::kReady:
      if (sender->record && sender->record->state() == pb::Replica::STARTING) {
        sender->record->set_state(pb::Replica::READY);
        // The graph opens as a whole, so that the first requests do not all land on the quickest worker.
        if (std::ranges::all_of(replicas_,
                                [](const replica& each) { return each.record->state() == pb::Replica::READY; })) {
          publish();
          phase_ = phase::serving;
          ready_.set_value(replicas_.size());
        }
      }
      break;
    case pb::ToSupervisor::kFailed:
      lose(sender, from_proto(news.message.failed()));
      break;
    case pb::ToSupervisor::kTerminated:
      drain(sender);
      break;
    case pb::ToSupervisor::kDrained:
    case pb::ToSupervisor::BODY_NOT_SET:
      break;
  }
}

void supervisor::drain(std::vector<replica>::iterator leaving) {
  if (phase_ == phase::starting) {
    lose(leaving, absl::CancelledError("it was told to terminate"));
    return;
  }
  const auto gateway =
      std::ranges::find(replicas_, pb::GATEWAY, [](const replica& each) { return each.record->role(); });
  leaving->drained =
      std::chrono::steady_clock::now() + std::chrono::milliseconds{gateway->launch.node().gateway().drain_timeout_ms()};
  leaving->record->set_state(pb::Replica::DRAINING);
  publish();
}

void supervisor::lose(std::vector<replica>::iterator lost, const absl::Status& cause) {
  const auto& node = lost->launch.node();
  if (phase_ == phase::starting) {
    phase_ = phase::failed;
    ready_.set_value(make_error(cause.code(), "{} cannot start: {}", node.name(), message_of(cause)));
    return;
  }
  spdlog::log(absl::IsCancelled(cause) ? spdlog::level::info : spdlog::level::err, "{} {} is lost: {}", node.name(),
              lost->launch.id(), message_of(cause));
  // The gateway's actor fails only through a bug, and without it requests would hang rather than fail.
  DYNAMO_ASSERT(node.role() != pb::GATEWAY);
  replicas_.erase(lost);
  publish();
}

void supervisor::publish() {
  pb::ToChild message;
  auto& directory = *message.mutable_directory();
  *directory.mutable_edges() = graph_.edges();
  auto& here = *directory.add_processes() = host_->describe();
  for (const auto& each : replicas_) {
    auto& process = each.process ? *directory.add_processes() = each.address : here;
    *process.add_replicas() = *each.record;
  }
  for (const auto& each : replicas_)
    if (each.process)
      each.process->send(message);
  host_->update(directory);
}

void supervisor::end_replicas() {
  for (const auto& each : replicas_)
    if (each.process)
      each.process->ask_to_exit();
  const auto deadline = std::chrono::steady_clock::now() + exit_grace;
  for (const auto& each : replicas_)
    if (each.process && each.record)
      each.process->await_exit(deadline);
  replicas_.clear();
}

}  // namespace dynamo
