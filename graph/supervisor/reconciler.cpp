// Lives and counts. The other reconciler_*.cpp have trials, shares of the host, and what only a planner needs.
#include "graph/supervisor/reconciler.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "actors/weights/unfinished.hpp"
#include "actors/weights/weights_search.hpp"
#include "base/log.hpp"

namespace dynamo {
namespace {

using std::chrono::milliseconds;

void log_life(spdlog::level::level_enum level, const pb::Replica& replica, std::string_view news) {
  log_event(level, fmt::format("{} {} {}", replica.node(), replica.id(), news),
            {{"node", replica.node()}, {"replica_id", replica.id()}});
}

}  // namespace

reconciler::reconciler(host_cores cores, std::function<replica_id()> fresh_id)
    : cores_{std::move(cores)}, fresh_id_{std::move(fresh_id)} {}

bool reconciler::scale(const std::string& name, std::uint32_t replicas) {
  const auto found = nodes_.find(name);
  if (found == nodes_.end() || !found->second.in_graph)
    return false;
  if (const auto& recipe = found->second.recipe)
    replicas = std::min(replicas, replica_limit(recipe->node()));
  if (!stopping_ && std::exchange(found->second.wanted, replicas) != replicas)
    spdlog::info("{} is scaled to {}", name, replicas);
  return true;
}

void reconciler::stop() {
  stopping_ = true;
  // A standby on another host leads only once this one has gone.
  for (auto& [name, each] : nodes_)
    if (each.recipe && each.recipe->node().role() == pb::PLANNER)
      each.wanted = 0;
  if (trial_ && !outcome_)
    fail_trial(absl::UnavailableError("the server is shutting down"));
}

void reconciler::drain_all() {
  stopping_ = true;
  if (trial_)
    fail_trial(absl::UnavailableError("the server is shutting down"));
  for (auto& [name, each] : nodes_) {
    each.changed = false;
    if (each.recipe && each.recipe->node().role() != pb::GATEWAY)
      each.wanted = 0;
  }
}

void reconciler::on_spawned(replica_id id, int pid) {
  if (auto* spot = find(id).spot)
    spot->record.set_pid(pid);
}

void reconciler::on_partnered(replica_id id, replica_id partnership) {
  if (auto* spot = find(id).spot)
    spot->partnership = partnership;
}

void reconciler::on_started(const pb::Replica& record) {
  const auto [owner, spot] = find(record.id());
  if (spot == nullptr || spot->stage >= phase::started)
    return;
  if (record.has_search())
    return on_search(*owner, *spot, record.search());
  spot->stage = is_unfinished(record) ? phase::seeking : phase::started;
  if (spot->stage == phase::started || may_download(record))  // A download has timeouts of its own.
    spot->due = time_point::max();
  spot->record = record;
}

/// Without a cause it has only begun, or waits for an engine that it has launched.
void reconciler::on_search(node& owner, slot& spot, const pb::Error& cause) {
  if (cause.code() == 0)
    return;
  log_event(spdlog::level::warn, fmt::format("{} {} is out of rotation", spot.record.node(), spot.record.id()),
            {{"node", spot.record.node()}, {"replica_id", spot.record.id()}, {"cause", cause.message()}});
  owner.health.set_last_failure(cause.message());
  *spot.record.mutable_search() = cause;
  if (spot.rank != standing::on_trial)  // It has loaded, and only its server is missing.
    spot.due = time_point::max();
}

void reconciler::on_ready(replica_id id, time_point now) {
  if (auto* spot = find(id).spot; spot != nullptr && spot->stage == phase::started) {
    spot->stage = phase::ready;
    spot->due = now + backoff::settling_time;
    if (spot->rank == standing::current)
      log_life(spdlog::level::info, spot->record, "is ready");
  }
}

void reconciler::on_drained(replica_id id) {
  const auto [owner, spot] = find(id);
  // Its partner on another host may have drained within the grace.
  if (spot != nullptr && spot->obeys_signal != time_point::max())
    obey_signal(*owner, *spot, {});
  if (spot != nullptr && spot->rank == standing::draining) {
    log_life(spdlog::level::info, spot->record, "has drained");
    end_life(*spot);
  }
}

void reconciler::on_terminated(replica_id id, time_point now) {
  auto* spot = find(id).spot;
  if (spot != nullptr && in_open_trial(*spot))
    on_failed(id, absl::CancelledError("it was told to terminate"), now);
  else if (spot != nullptr)
    spot->obeys_signal = std::min(spot->obeys_signal, now + signal_grace);
}

void reconciler::on_failed(replica_id id, const absl::Status& cause, time_point now) {
  const auto [owner, spot] = find(id);
  if (spot == nullptr)
    return;
  const auto& spec = spot->recipe->node();
  const auto why = message_of(cause);
  // Its partners may have served with it already, and then died or drained. That is no fault of a host that is
  // starting.
  if (in_open_trial(*spot) && edges_.empty() && spot->partnership != 0 && absl::IsCancelled(cause)) {
    log_life(spdlog::level::warn, spot->record, fmt::format("is given up: {}", why));
    return retire(*spot, now);
  }
  if (in_open_trial(*spot))
    return fail_trial(make_error(cause.code(), "{} cannot start: {}", spec.name(), why));
  const std::initializer_list<log_field> fields{{"node", spec.name()}, {"replica_id", id}, {"cause", why}};
  log_event(spdlog::level::err, fmt::format("{} {} is lost", spec.name(), id), fields);
  // The gateway's actor fails only through a bug, and without it requests would hang rather than fail.
  DYNAMO_ASSERT(spec.role() != pb::GATEWAY);
  owner->health.set_last_failure(why);
  if (stopping_ || spot->rank == standing::outgoing || spot->rank == standing::draining) {
    end_life(*spot);
    return;
  }
  owner->sleeps = false;  // Requests wait for a restart no longer than they do anywhere else.
  const auto wait = spot->restarts.after_death(milliseconds{spec.restart_backoff_ms()});
  end_life(*spot, now + wait);
  owner->health.set_restarts(owner->health.restarts() + 1);
  if (spot->restarts.crash_loop())
    log_event(spdlog::level::err,
              fmt::format("{} is in a crash loop, and is tried again in {}ms", spec.name(), wait.count()), fields);
}

reconciler::actions reconciler::step(time_point now) {
  fail_slow_loads(now);
  judge_trial();
  for (auto& [name, each] : nodes_)
    serve_timers(each, now);
  for (auto& [name, each] : nodes_) {
    roll(each, now);
    resize(each, now);
    give_out_urls(each, now);
    note_sleep(each, now);
    std::erase_if(each.slots, [this](const slot& spot) {
      return spot.stage == phase::vacant &&
             (stopping_ || spot.rank == standing::outgoing || spot.rank == standing::draining);
    });
  }
  give_out_gpus();
  give_out_numa_nodes();
  for (auto& [name, each] : nodes_)
    for (auto& spot : each.slots)
      if (spot.stage == phase::vacant && spot.due <= now)
        launch(spot, now);
  if (!trial_)
    std::erase_if(nodes_, [](const auto& entry) { return !entry.second.recipe && entry.second.slots.empty(); });
  return std::exchange(pending_, {});
}

time_point reconciler::next_step() const {
  auto next = time_point::max();
  for (const auto& [name, each] : nodes_) {
    next = std::min(next, each.awake_at);
    for (const auto& spot : each.slots)
      next = std::min({next, spot.due, spot.obeys_signal});
  }
  return next;
}

reconciler::snapshot reconciler::view() const {
  // A prefill worker fails its start if the decode workers that it sees all refuse it, so those on trial go first. And
  // listing a trial's replicas together spares a large graph a new topology for each.
  bool trial_loads = false;
  bool decode_starts = false;
  for (const auto& [name, each] : nodes_) {
    for (const auto& spot : each.slots) {
      if (in_open_trial(spot) && !spot.is_searching()) {
        trial_loads = trial_loads || spot.stage < phase::started;
        decode_starts = decode_starts || (spot.role() == pb::DECODE && spot.stage < phase::ready);
      }
    }
  }
  snapshot result;
  for (const auto& [name, each] : nodes_) {
    auto health = each.health;
    for (const auto& spot : each.slots) {
      const bool held = in_open_trial(spot) && (trial_loads || (decode_starts && spot.role() == pb::PREFILL));
      const bool loops = spot.restarts.crash_loop() && spot.rank != standing::draining;
      health.set_crash_loop(health.crash_loop() || loops);
      if (spot.stage >= phase::started && !held) {
        auto& member = result.members.emplace_back(spot.record);
        if (spot.rank == standing::draining)
          member.set_state(pb::Replica::DRAINING);
        else if (spot.stage == phase::ready && spot.rank != standing::on_trial)
          member.set_state(pb::Replica::READY);
      } else if (!spot.record.weights_key().empty()) {
        result.members.emplace_back(spot.record).clear_kv_format();  // Unfinished, so that weights can move meanwhile.
      } else if (!loops) {
        (*result.directory.add_expected() = spot.record).clear_search();
      }
    }
    if (!health.last_failure().empty()) {
      health.set_node(name);
      *result.directory.add_health() = std::move(health);
    }
  }
  add_sleeping_pools(result.directory);
  add_edges(result.directory);
  return result;
}

std::map<std::string, std::uint32_t> reconciler::counts() const {
  std::map<std::string, std::uint32_t> result;
  for (const auto& [name, each] : nodes_)
    if (each.in_graph && !stopping_)
      result[name] = each.wanted;
  return result;
}

bool reconciler::only_gateways_live() const {
  return std::ranges::all_of(nodes_, [](const auto& entry) {
    return std::ranges::all_of(entry.second.slots, [](const slot& spot) { return spot.role() == pb::GATEWAY; });
  });
}

bool reconciler::serves() const {
  return !stopping_ && !edges_.empty() && std::ranges::all_of(nodes_, [](const auto& entry) {
    const auto is_ready = [](const slot& spot) {
      return spot.stage == phase::ready && spot.rank != standing::draining;
    };
    return entry.second.wanted == 0 || std::ranges::any_of(entry.second.slots, is_ready);
  });
}

bool reconciler::has_weights(const std::string& model) const {
  return std::ranges::any_of(nodes_, [&](const auto& entry) {
    return std::ranges::any_of(entry.second.slots, [&](const slot& spot) {
      return spot.record.model() == model && !spot.record.weights_key().empty();
    });
  });
}

reconciler::place reconciler::find(replica_id id) {
  for (auto& [name, each] : nodes_)
    for (auto& spot : each.slots)
      if (spot.stage != phase::vacant && spot.record.id() == id)
        return {&each, &spot};
  return {};
}

void reconciler::end_life(slot& spot, time_point next_launch) {
  if (spot.stage != phase::vacant)
    pending_.end.push_back(spot.record.id());
  spot.stage = phase::vacant;
  spot.due = next_launch;
  spot.obeys_signal = time_point::max();
  spot.record.set_id(0);
  spot.record.set_pid(0);
  spot.record.clear_kv_format();
  spot.record.clear_load();
  spot.record.clear_rank_pids();
  spot.record.clear_follows();
  spot.partnership = 0;
  spot.record.clear_fronted();
  spot.record.clear_search();
  spot.record.clear_weights();
  spot.record.clear_weights_key();
}

void reconciler::retire(slot& spot, time_point now) {
  if (spot.stage == phase::ready && spot.rank != standing::on_trial && spot.role() != pb::PLANNER) {
    log_life(spdlog::level::info, spot.record, "is draining");
    spot.due = now + milliseconds{spot.recipe->node().drain_timeout_ms()};
  } else {
    end_life(spot);
  }
  spot.rank = standing::draining;
}

void reconciler::fail_slow_loads(time_point now) {
  for (auto& [name, each] : nodes_)
    for (auto& spot : each.slots)
      if ((spot.stage == phase::loading || spot.stage == phase::seeking) && spot.due <= now)
        on_failed(
            spot.record.id(),
            make_error(absl::StatusCode::kDeadlineExceeded, "it has not loaded within its start_timeout of {}ms{}{}",
                       spot.recipe->node().start_timeout_ms(), spot.is_searching() ? ": " : "",
                       spot.record.search().message()),
            now);
}

void reconciler::obey_signal(node& owner, slot& spot, time_point now) {
  spot.obeys_signal = time_point::max();
  if (stopping_ || spot.rank == standing::draining)
    return;
  auto& successor = owner.slots.emplace_back(spot);
  successor.stage = phase::vacant;
  successor.gpus.clear();
  successor.numa_node.reset();
  end_life(successor);
  retire(spot, now);
}

void reconciler::serve_timers(node& owner, time_point now) {
  for (auto& spot : owner.slots) {
    if (spot.obeys_signal <= now)
      obey_signal(owner, spot, now);
    if (spot.stage != phase::ready || spot.due > now)
      continue;
    if (spot.rank == standing::draining) {
      log_life(spdlog::level::warn, spot.record, "has not drained within its drain_timeout, and is ended");
      end_life(spot);
    } else {
      spot.restarts.settle();
      spot.due = time_point::max();
    }
  }
}

void reconciler::resize(node& owner, time_point now) {
  std::vector<slot*> current;
  std::size_t old = 0;
  for (auto& spot : owner.slots) {
    if (spot.rank == standing::current)
      current.push_back(&spot);
    else if (spot.rank != standing::on_trial && spot.stage != phase::vacant && spot.recipe != owner.recipe)
      ++old;
  }
  // The least advanced go first, and of equals the newest, whose caches are coldest.
  std::ranges::stable_sort(current, std::greater{},
                           [](const slot* spot) { return std::pair{spot->stage, spot->partnership}; });
  for (; current.size() > owner.wanted; current.pop_back())
    retire(*current.back(), now);

  // A roll takes room for one replica more than the node has.
  const std::size_t room = owner.wanted + 1 - std::min<std::size_t>(old, owner.wanted);
  const auto target = std::min<std::size_t>(owner.wanted, room);
  if (stopping_ || !owner.recipe || current.size() >= target)
    return;
  const auto cpu = late_share(owner.recipe->node(), wanted_workers());
  owner.slots.insert(owner.slots.end(), target - current.size(), {.recipe = owner.recipe, .cpu = cpu});
}

/// Whether it is an encoder that no successor stands in for, and workers of the old graph may still ask it.
bool reconciler::has_old_readers(const node& owner, const slot& outgoing) const {
  const auto& model = outgoing.recipe->node().model();
  if (outgoing.role() != pb::ENCODE || (owner.recipe && owner.recipe->node().model() == model))
    return false;
  const auto reads = [&](const slot& spot) {
    return is_worker(spot.role()) && spot.rank != standing::current && spot.stage == phase::ready &&
           spot.recipe->node().model() == model;
  };
  return std::ranges::any_of(nodes_, [&](const auto& entry) { return std::ranges::any_of(entry.second.slots, reads); });
}

void reconciler::roll(node& owner, time_point now) {
  std::vector<slot*> outgoing;
  for (auto& spot : owner.slots) {
    if (spot.rank == standing::outgoing && spot.stage == phase::ready)
      outgoing.push_back(&spot);
    else if (spot.rank == standing::outgoing)
      retire(spot, now);
  }
  if (outgoing.empty())
    return;
  std::ranges::stable_sort(outgoing, std::greater{}, &slot::partnership);
  // Old replicas may be able to work only with one another, so one of each stays until every successor serves.
  const bool new_graph_serves = std::ranges::all_of(nodes_, [&](const auto& entry) {
    const node& other = entry.second;
    return !other.changed || other.wanted == 0 || std::ranges::any_of(other.slots, &slot::serves);
  });
  const std::size_t ready = std::ranges::count_if(owner.slots, &slot::serves);
  for (const std::size_t kept = new_graph_serves && !has_old_readers(owner, *outgoing.front()) ? 0 : 1;
       outgoing.size() > kept && ready + outgoing.size() > owner.wanted; outgoing.pop_back())
    retire(*outgoing.back(), now);
}

void reconciler::launch(slot& spot, time_point now) {
  auto& order = pending_.launch.emplace_back(*spot.recipe);
  order.set_id(fresh_id_());
  equip(order, spot);
  spot.stage = phase::loading;
  const milliseconds timeout{order.node().start_timeout_ms()};
  spot.due = timeout.count() > 0 ? now + timeout : time_point::max();
  spot.record.set_id(order.id());
  spot.record.set_node(order.node().name());
  spot.record.set_role(order.node().role());
  spot.record.set_model(order.node().model());
}

}  // namespace dynamo
