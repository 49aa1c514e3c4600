#include "graph/supervisor/replica_runner.hpp"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "graph/supervisor/host_plan.hpp"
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

/// Hosts form a replica only within their gang. With ordinals, each run of as many as a replica needs is one.
std::string gang_of(const host_labels& labels, int hosts) {
  if (const auto named = labels.find("gang"); named != labels.end())
    return " " + absl::BytesToHexString(named->second);
  std::uint32_t ordinal = 0;
  return labels.contains("ordinal") && absl::SimpleAtoi(labels.at("ordinal"), &ordinal)
             ? fmt::format(" #{}", ordinal / hosts)
             : "";
}

}  // namespace

replica_runner::replica_runner(std::unique_ptr<actor_host> host, pb::Network network, host_labels labels,
                               resident_factory make_resident, event_sink events)
    : host_{std::move(host)},
      network_{std::move(network)},
      labels_{std::move(labels)},
      make_resident_{std::move(make_resident)},
      events_{std::move(events)} {}

replica_runner::~replica_runner() {
  const auto deadline = std::chrono::steady_clock::now() + exit_grace;
  for (auto& [id, each] : children_)
    each.processes.end(deadline);
  for (const auto& [id, each] : children_)
    if (each.listed)
      each.processes.await_exit(deadline);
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
  if (network_.link_timeout_ms() != 0)
    order.mutable_network()->set_link_timeout_ms(order.node().heartbeat_timeout_ms());
  DYNAMO_RETURN_IF_ERROR(host_->listen());
  const int hosts = hosts_of(order.node());
  if (hosts == 1)
    return start_processes(order, now);
  spdlog::info("{} {} waits for {} more host{}", order.node().name(), id, hosts - 1, hosts == 2 ? "" : "s");
  meeting_.add(id, group_recipe(order.node()) + gang_of(labels_, hosts), hosts);
  spanning_[id] = std::move(order);
  return 0;
}

absl::StatusOr<int> replica_runner::start_processes(const pb::Launch& order, time_point now) {
  const auto id = order.id();
  const auto report = [id, events = events_](int member, pb::ToSupervisor message) {
    events({.from = id, .message = std::move(message), .member = member});
  };
  const auto on_exit = [this, id](int member, const absl::Status& cause) {
    auto event = failure(id, cause, true);
    event.member = member;
    events_(std::move(event));
  };
  DYNAMO_ASSIGN_OR_RETURN(auto processes, process_group::start(order, {report, on_exit}, now));
  return children_.emplace(id, child{std::move(processes)}).first->second.processes.first().pid();
}

std::vector<replica_event> replica_runner::meet(std::span<const pb::Host> others, time_point now) {
  std::vector<replica_event> events;
  for (const auto& news : meeting_.update(others))
    if (auto event = act_on(news, now))
      events.push_back(*std::move(event));
  return events;
}

std::optional<replica_event> replica_runner::act_on(const rank_meeting::news& news, time_point now) {
  using kind = rank_meeting::news::kind;
  auto& order = spanning_.at(news.share);
  replica_event event{.from = news.share};
  switch (news.what) {
    case kind::formed: {
      order.set_rank(news.place * local_ranks(order.node()));
      const auto pid = start_processes(order, now);
      event.partnership = meeting_.find(news.share)->members(0);
      return pid.ok() ? event : failure(news.share, pid.status(), false);
    }
    case kind::carded: {
      const auto found = children_.find(news.share);
      if (found != children_.end())
        found->second.processes.send_roster(news.roster);
      if (news.place == 0)
        return std::nullopt;
      auto& record = *event.message.mutable_started();
      record.set_id(news.share);
      record.set_node(order.node().name());
      record.set_role(order.node().role());
      record.set_model(order.node().model());
      record.set_follows(true);
      return event;
    }
    case kind::ready:
      event.message.set_ready(true);
      return event;
    case kind::leaving:
      event.message.set_terminated(true);
      return event;
    case kind::left:
      event.message.set_drained(true);
      return event;
    case kind::broken:
      break;
  }
  return failure(news.share, absl::CancelledError("its ranks on another host have ended"), false);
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
  meeting_.remove(id);
  const bool spans_hosts = spanning_.erase(id) > 0;
  if (const auto found = children_.find(id); found != children_.end()) {
    found->second.processes.end(found->second.drained ? now + exit_grace : now);
  } else if (const auto loading = loaders_.find(id); loading != loaders_.end()) {
    loading->second.ended = true;
  } else if (!spans_hosts) {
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
  auto& processes = found->second.processes;
  auto* share = meeting_.find(event.from);
  if (event.last) {
    if (processes.on_exit(event.member))
      children_.erase(found);
  } else if (event.message.has_alive()) {
    processes.on_answer(event.member);
  } else if (event.message.has_listening()) {
    found->second.entry = event.message.listening();
  } else if (event.message.has_drained()) {
    found->second.drained = true;
  } else if (event.message.has_ready() && share != nullptr && processes.leads()) {
    share->set_ready(true);
  } else if (const auto cards =
                 event.message.has_card() ? processes.on_card(event.member, event.message.card()) : std::nullopt) {
    if (share != nullptr)
      *share->mutable_cards() = cards->cards();
    else if (!processes.is_ended())
      processes.send_roster(*cards);
  }
}

std::vector<replica_event> replica_runner::check_pulses(time_point now) {
  std::vector<replica_event> frozen;
  for (auto& [id, each] : children_)
    if (const auto status = each.processes.check_pulses(now); !status.ok())
      frozen.push_back(failure(id, status, false));
  return frozen;
}

time_point replica_runner::next_check() const {
  auto next = time_point::max();
  for (const auto& [id, each] : children_)
    next = std::min(next, each.processes.next_check());
  return next;
}

void replica_runner::list(std::vector<pb::Replica> members, pb::Directory& directory) {
  auto& own = *directory.add_processes() = host_->describe();
  for (auto& member : members) {
    if (auto* share = meeting_.find(member.id()); share != nullptr && member.state() == pb::Replica::DRAINING)
      share->set_leaving(true);
    if (member.follows())
      continue;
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
    if (!each.listed || each.processes.is_ended())
      continue;
    if (!frame) {
      pb::ToChild order;
      *order.mutable_directory() = directory;
      frame = std::make_shared<std::string>(to_frame(order));
    }
    each.processes.first().send_directory(frame);
  }
}

}  // namespace dynamo
