#include "actors/gateway/media/media_queue.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "actors/diffusion/media_messages.hpp"
#include "base/log.hpp"
#include "transport/error.hpp"

namespace dynamo {

absl::Status media_model::is_served(const pb::Topology& members, bool or_soon) const {
  for (const auto& replica : members.replicas())
    if (runs_on(replica) &&
        (replica.state() == pb::Replica::READY || (or_soon && replica.state() == pb::Replica::STARTING)))
      return absl::OkStatus();
  if (or_soon && std::ranges::any_of(members.expected(), [this](const pb::Replica& each) { return runs_on(each); }))
    return absl::OkStatus();
  return make_error(absl::StatusCode::kUnavailable, "the node '{}' has no replica that is ready",
                    fmt::join(nodes, "' or '"));
}

absl::Status media_queue::submit(std::uint64_t id, media_model model, pb::MediaOrder order, observer watcher) {
  DYNAMO_RETURN_IF_ERROR(model.is_served(context_.members().proto(), /*or_soon=*/true));
  if (jobs_.size() >= settings_.media().max_jobs())
    return make_error(absl::StatusCode::kResourceExhausted,
                      "the server is overloaded: {} jobs wait or run (the gateway's max_jobs)", jobs_.size());
  jobs_.push_back({id, std::move(model), std::move(order), std::move(watcher)});
  dispatch();
  return absl::OkStatus();
}

void media_queue::cancel(std::uint64_t id) {
  const auto found = std::ranges::find(jobs_, id, &job::id);
  if (found == jobs_.end())
    return;
  tell_media<pb::ToWorker>(context_, found->replica, [&](auto& message) { message.set_cancel(found->order.id()); });
  jobs_.erase(found);
  dispatch();
}

void media_queue::fail_all(const absl::Status& cause) {
  for (const auto& each : std::exchange(jobs_, {})) {
    tell_media<pb::ToWorker>(context_, each.replica, [&](auto& message) { message.set_cancel(each.order.id()); });
    each.watcher.on_end(cause);
  }
}

std::size_t media_queue::waiting() const {
  return std::ranges::count(jobs_, 0U, &job::replica);
}

bool media_queue::has_job_on(replica_id replica) const {
  return std::ranges::count(jobs_, replica, &job::replica) > 0;
}

void media_queue::on_topology() {
  const auto& members = context_.members();
  std::erase_if(backlogs_, [&](const auto& entry) { return !members.has(entry.first); });
  for (auto next = jobs_.begin(); next != jobs_.end();)
    if (const auto each = next++; each->replica != 0 && !members.has(each->replica))
      retry(each, absl::UnavailableError("its worker has died"));
  dispatch();
}

void media_queue::receive(replica_id from, pb::MediaMessage& message) {
  const auto attempt = message.has_progress() ? message.progress().id() : message.outcome().id();
  const auto found =
      std::ranges::find_if(jobs_, [&](const job& each) { return each.replica == from && each.order.id() == attempt; });
  if (message.has_backlog()) {
    backlogs_[from] = message.backlog();
  } else if (found == jobs_.end()) {
    return;
  } else if (message.has_progress()) {
    return found->watcher.on_progress(message.progress().percent());
  } else if (const auto status = from_proto(message.outcome().error());
             absl::IsUnavailable(status) || absl::IsResourceExhausted(status)) {
    retry(found, status);
  } else if (!status.ok()) {
    end(found, status);
  } else {
    end(found, std::move(*message.mutable_outcome()));
  }
  dispatch();
}

void media_queue::dispatch() {
  std::set<std::string> full_models;
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const auto each = next++;
    if (each->replica != 0)
      continue;
    if (!each->model.is_served(context_.members().proto(), /*or_soon=*/false).ok()) {
      strand(each);
      continue;
    }
    each->stranded_since.reset();
    const auto* chosen = full_models.contains(each->model.name) ? nullptr : choose(*each);
    if (chosen == nullptr) {
      full_models.insert(each->model.name);
      continue;
    }
    each->replica = chosen->id();
    each->order.set_id(context_.fresh_id());
    tell_media<pb::ToWorker>(context_, each->replica, [&](auto& message) { *message.mutable_order() = each->order; });
  }
}

const pb::Replica* media_queue::choose(const job& next) const {
  const pb::Replica* best = nullptr;
  std::pair<bool, double> least;
  for (const auto* replica : context_.members().with_role(next.model.role)) {
    const auto others = backlogs_.find(replica->id());
    if (others == backlogs_.end() || replica->state() != pb::Replica::READY || !next.model.runs_on(*replica))
      continue;
    std::uint32_t own_jobs = 0;
    double work = others->second.work();
    for (const auto& each : jobs_) {
      own_jobs += each.replica == replica->id() ? 1 : 0;
      work += each.replica == replica->id() ? work_of(each.order) : 0;
    }
    // Another gateway learns first when its job ends, and could keep a replica to itself. So one job may wait there.
    const bool has_room =
        own_jobs + others->second.jobs() < replica->max_batch() || (own_jobs == 0 && others->second.jobs() > 0);
    if (const std::pair cost{replica->id() == next.last_replica, work}; has_room && (best == nullptr || cost < least))
      std::tie(best, least) = std::pair{replica, cost};
  }
  return best;
}

void media_queue::strand(place waiting) {
  const std::chrono::milliseconds patience{settings_.failover_timeout_ms()};
  const auto& members = context_.members().proto();
  if (!waiting->stranded_since) {
    waiting->stranded_since = context_.now();
    context_.post_after(patience, [this] { dispatch(); });
  }
  if (const auto soon = waiting->model.is_served(members, /*or_soon=*/true); !soon.ok())
    end(waiting, soon);
  else if (context_.now() - *waiting->stranded_since >= patience)
    end(waiting, make_error(absl::StatusCode::kUnavailable, "{}, after {}ms (the gateway's failover_timeout)",
                            message_of(waiting->model.is_served(members, /*or_soon=*/false)), patience.count()));
}

void media_queue::retry(place lost, const absl::Status& cause) {
  lost->last_replica = std::exchange(lost->replica, 0);
  if (++lost->setbacks >= settings_.max_attempts())
    return end(lost, make_error(cause.code(),
                                "the job has been tried {} times (the gateway's max_attempts); the last time, {}",
                                lost->setbacks, message_of(cause)));
  log_event(spdlog::level::warn, "starting a job again",
            {{"worker_id", lost->last_replica}, {"cause", message_of(cause)}});
  lost->watcher.on_progress(std::nullopt);
}

void media_queue::end(place over, absl::StatusOr<pb::MediaOutcome> outcome) {
  const auto on_end = std::move(over->watcher.on_end);
  jobs_.erase(over);
  on_end(std::move(outcome));
}

}  // namespace dynamo
