#include "graph/supervisor/replica_runner.hpp"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "graph/supervisor/replica.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::seconds exit_grace{2};

replica_event failure(replica_id id, const absl::Status& cause, bool last) {
  replica_event event{.from = id, .last = last};
  *event.message.mutable_failed() = to_proto(cause);
  return event;
}

}  // namespace

replica_runner::replica_runner(std::unique_ptr<actor_host> host, pb::Network network, resident_factory make_resident,
                               event_sink events)
    : host_{std::move(host)},
      network_{std::move(network)},
      make_resident_{std::move(make_resident)},
      events_{std::move(events)} {}

replica_runner::~replica_runner() {
  for (const auto& [id, each] : children_)
    each.process->ask_to_exit();
  const auto deadline = std::chrono::steady_clock::now() + exit_grace;
  for (const auto& [id, each] : children_)
    if (each.listed)
      each.process->await_exit(deadline);
  children_.clear();
  line_->cut(time_point::max());
  for (auto& [id, each] : loaders_) {
    if (each.done.wait_until(deadline) != std::future_status::ready) {
      spdlog::warn("replica {} is still loading, and is abandoned", id);
      each.thread.detach();
    }
  }
  loaders_.clear();
  host_.reset();
}

absl::StatusOr<int> replica_runner::launch(pb::Launch order, time_point now) {
  const auto id = order.id();
  *order.mutable_network() = network_;
  if (order.node().placement() == pb::THREAD) {
    try {
      start_loader(std::move(order));
    } catch (const std::system_error& thrown) {
      return system_error("cannot start a thread", thrown.code().value());
    }
    return ::getpid();
  }
  const std::chrono::milliseconds timeout{order.node().heartbeat_timeout_ms()};
  if (network_.link_timeout_ms() != 0)
    order.mutable_network()->set_link_timeout_ms(timeout.count());
  DYNAMO_RETURN_IF_ERROR(host_->listen());
  const auto report = [id, events = events_](pb::ToSupervisor message) { events({id, std::move(message)}); };
  const auto on_exit = [this, id](const absl::Status& cause) { events_(failure(id, cause, true)); };
  DYNAMO_ASSIGN_OR_RETURN(auto process, child_process::start(order, {report, on_exit}));
  const int pid = process->pid();
  children_.emplace(id, child{.process = std::move(process), .timeout = timeout, .pulse = {timeout, now}});
  return pid;
}

void replica_runner::start_loader(pb::Launch order) {
  const auto id = order.id();
  const auto tell = [this, line = line_](replica_event event) { line->call([&] { events_(std::move(event)); }); };
  const auto report = [id, tell](pb::ToSupervisor message) { tell({id, std::move(message)}); };
  const auto make_resident = [this, line = line_, order](std::shared_ptr<node_context> context) {
    absl::StatusOr<any_node> made = absl::UnavailableError("the server is shutting down");
    line->call([&] { made = make_resident_(order, std::move(context)); });
    return made;
  };
  std::packaged_task<void()> load{[=, start = host_->start_later(id, report), order = std::move(order)] {
    start_replica(start, order, report, make_resident);
    tell({.from = id, .last = true});
  }};
  auto done = load.get_future();
  loaders_.emplace(id, loader{.thread = std::jthread{std::move(load)}, .done = std::move(done)});
}

void replica_runner::end(replica_id id, time_point now) {
  if (const auto found = children_.find(id); found != children_.end()) {
    auto& leaving = found->second;
    leaving.killed_at = leaving.drained ? now + exit_grace : now;
    leaving.process->ask_to_exit();
  } else if (const auto loading = loaders_.find(id); loading != loaders_.end()) {
    loading->second.ended = true;
  } else {
    host_->stop(id);
  }
}

void replica_runner::observe(const replica_event& event) {
  if (const auto loading = loaders_.find(event.from); event.last && loading != loaders_.end()) {
    if (loading->second.ended)
      host_->stop(event.from);
    loaders_.erase(loading);
  }
  const auto found = children_.find(event.from);
  if (found == children_.end())
    return;
  if (event.last)
    children_.erase(found);
  else if (event.message.has_alive())
    found->second.pulse.on_answer();
  else if (event.message.has_listening())
    found->second.entry = event.message.listening();
  else if (event.message.has_drained())
    found->second.drained = true;
}

std::vector<replica_event> replica_runner::check_pulses(time_point now) {
  std::vector<replica_event> frozen;
  for (auto& [id, each] : children_) {
    if (each.killed_at) {
      if (*each.killed_at <= now) {
        each.process->kill();
        each.killed_at = time_point::max();
      }
      continue;
    }
    const auto verdict = each.pulse.tick(now);
    if (verdict == heartbeat::verdict::ping) {
      each.process->ping();
    } else if (verdict == heartbeat::verdict::frozen) {
      const auto cause = make_error(absl::StatusCode::kDeadlineExceeded,
                                    "its process {} was silent for the heartbeat_timeout of {}ms, and is killed",
                                    each.process->pid(), each.timeout.count());
      frozen.push_back(failure(id, cause, false));
    }
  }
  return frozen;
}

time_point replica_runner::next_check() const {
  auto next = time_point::max();
  for (const auto& [id, each] : children_)
    next = std::min(next, each.killed_at.value_or(each.pulse.due()));
  return next;
}

void replica_runner::list(std::vector<pb::Replica> members, pb::Directory& directory) {
  auto& own = *directory.add_processes() = host_->describe();
  for (auto& member : members) {
    member.set_host(network_.host());
    auto* entry = &own;
    if (const auto found = children_.find(member.id()); found != children_.end()) {
      found->second.listed = true;
      entry = &(*directory.add_processes() = found->second.entry);
    }
    *entry->add_replicas() = std::move(member);
  }
}

void replica_runner::publish(const pb::Directory& directory) {
  // First, so that a gateway here expects a successor before a child tells it that it drains.
  host_->update(directory);
  std::shared_ptr<const std::string> frame;
  for (const auto& [id, each] : children_) {
    if (!each.listed || each.killed_at)
      continue;
    if (!frame) {
      pb::ToChild order;
      *order.mutable_directory() = directory;
      frame = std::make_shared<std::string>(to_frame(order));
    }
    each.process->send_directory(frame);
  }
}

}  // namespace dynamo
