#include "actors/gateway/gateway_node.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "actors/gateway/media/media_desk.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::milliseconds clearing_period{20};
constexpr std::size_t kept_decisions = 50;

absl::Status shutting_down() {
  return absl::UnavailableError("the server is shutting down");
}

}  // namespace

gateway_node::gateway_node(std::shared_ptr<node_context> context, const pb::GatewaySettings& settings)
    : context_{std::move(context)},
      tracker_{*context_},
      media_{std::make_unique<media_desk>(*context_)},
      max_sequences_{settings.max_sequences()} {
  tracker_.configure(settings);
  media_->configure(settings);
}

gateway_node::~gateway_node() = default;

void gateway_node::on_topology() {
  const auto& members = context_->members();
  auto view = std::make_shared<const service_view>(members, context_->id());
  {
    const std::lock_guard lock{mutex_};
    view_ = view;
    replicas_ = static_cast<std::size_t>(std::ranges::count_if(members.with_role(pb::GATEWAY), [&](const auto* other) {
      return other->node() == members.find(context_->id())->node() && other->state() == pb::Replica::READY;
    }));
    absl::erase_if(loads_, [&](const auto& entry) { return !members.has(entry.first); });
    changed_.notify_all();
  }
  tracker_.on_topology(std::move(view));
  media_->on_topology();
  count_media_jobs();
  std::erase_if(cleared_, [&](replica_id id) { return !members.has(id); });
  watch_draining();
  if (!members.proto().linking() && members.find(context_->id())->state() == pb::Replica::STARTING)
    context_->report_ready();
}

std::vector<const pb::Replica*> gateway_node::uncleared() const {
  std::vector<const pb::Replica*> result;
  for (const auto& replica : context_->members().proto().replicas())
    if (replica.state() == pb::Replica::DRAINING && replica.role() != pb::GATEWAY && !cleared_.contains(replica.id()))
      result.push_back(&replica);
  return result;
}

/// Never at once: sequences that were admitted under the topology before may still be in the mailbox.
void gateway_node::watch_draining() {
  if (!uncleared().empty() && !std::exchange(clearing_due_, true))
    context_->post_after(clearing_period, [this] { clear_draining(); });
}

void gateway_node::clear_draining() {
  clearing_due_ = false;
  const auto draining = uncleared();
  tracker_.drop_idle([&](replica_id id) { return std::ranges::count(draining, id, &pb::Replica::id) > 0; });
  const auto needed = tracker_.needed(draining);
  const auto clear = [](auto& message) { message.set_cleared(true); };
  for (const auto* replica : draining) {
    if (takes_jobs(replica->role()) ? media_->jobs.has_job_on(replica->id()) : needed.contains(replica->id()))
      continue;
    cleared_.insert(replica->id());
    if (has_engine(replica->role()))
      tell<pb::ToWorker>(*context_, replica->id(), clear);
    else
      tell<pb::ToRouter>(*context_, replica->id(), clear);
  }
  watch_draining();
}

void gateway_node::receive(pb::ToGateway& message) {
  const auto from = message.header().from();
  switch (message.body_case()) {
    case pb::ToGateway::kReport:
      // The load first, so that a client who has its last token finds the blocks free.
      if (message.report().has_load())
        note_load(from, message.report().load());
      for (auto& update : *message.mutable_report()->mutable_updates())
        tracker_.on_update(from, update);
      break;
    case pb::ToGateway::kLost:
      tracker_.on_lost(message.lost());
      break;
    case pb::ToGateway::kAssigned:
      tracker_.on_assigned(message.assigned());
      break;
    case pb::ToGateway::kCutOff:
      tracker_.on_doubt(message.cut_off());
      break;
    case pb::ToGateway::kImageWanted:
      tracker_.on_image_wanted(from, message.image_wanted());
      break;
    case pb::ToGateway::kMedia:
      media_->receive(from, message.media());
      count_media_jobs();
      break;
    case pb::ToGateway::kDecision:
      note_decision(message.decision());
      break;
    case pb::ToGateway::BODY_NOT_SET:
      break;
  }
}

void gateway_node::note_load(replica_id from, const pb::Load& load) {
  const auto* sender = context_->members().find(from);
  if (sender == nullptr)
    return;
  std::unique_lock lock{mutex_};
  const bool is_first = loads_.insert_or_assign(from, load).second;
  lock.unlock();
  if (is_first)
    tracker_.on_first_report(*sender);
}

void gateway_node::note_decision(std::string text) {
  const std::lock_guard lock{mutex_};
  decisions_.insert(decisions_.begin(), {std::chrono::system_clock::now(), std::move(text)});
  decisions_.resize(std::min(decisions_.size(), kept_decisions));
}

std::vector<planner_note> gateway_node::decisions() const {
  const std::lock_guard lock{mutex_};
  return decisions_;
}

gateway_capacity gateway_node::capacity() const {
  const std::lock_guard lock{mutex_};
  return {max_sequences_, replicas_};
}

pb::KvFormat gateway_node::kv_format(const std::string& model) const {
  const std::lock_guard lock{mutex_};
  const auto* format = view_->of(model).format;
  return format != nullptr ? *format : pb::KvFormat{};
}

absl::Status gateway_node::submit(std::vector<submission> choices) {
  const std::lock_guard lock{mutex_};
  if (draining_)
    return shutting_down();
  for (const auto& choice : choices)
    DYNAMO_RETURN_IF_ERROR(view_->check(choice.sequence));
  const bool is_idle = choices.size() == 1 && choices[0].sequence.hints().idle();
  if (is_idle && idle_in_flight_.size() >= max_idle_sequences)
    return make_error(absl::StatusCode::kResourceExhausted, "{} idle sequences are in flight", max_idle_sequences);
  if (!is_idle && in_flight_.size() + choices.size() > max_sequences_) {
    for (auto& choice : choices)
      context_->post([this, refused = std::move(choice.sequence)] { tracker_.count_refused(refused); });
    return make_error(
        choices.size() > max_sequences_ ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kResourceExhausted,
        "the request would pass the limit of {} sequences in flight (the gateway's max_sequences)", max_sequences_);
  }
  for (const auto& choice : choices)
    (is_idle ? idle_in_flight_ : in_flight_).insert(choice.sequence.id());
  // Posted under the lock, so that it reaches the actor before the end of a drain does.
  context_->post([this, choices = std::move(choices)]() mutable {
    for (auto& choice : choices) {
      const auto observe = [this, on_update = std::move(choice.on_update)](const auto& update) {
        // First, so that a client who has its last token finds the place free.
        if (update.finish() != pb::UNFINISHED)
          free_place(update.id());
        on_update(update);
      };
      tracker_.submit(std::move(choice.sequence), observe, /*is_first=*/&choice == choices.data(), choice.image_files);
    }
  });
  return absl::OkStatus();
}

void gateway_node::cancel(sequence_id id) {
  free_place(id);
  context_->post([this, id] { tracker_.cancel(id); });
}

void gateway_node::set_paused(sequence_id id, bool paused) {
  context_->post([this, id, paused] { tracker_.set_paused(id, paused); });
}

void gateway_node::at_media_desk(std::function<void(media_desk&)> task) {
  context_->post([this, task = std::move(task)] {
    task(*media_);
    count_media_jobs();
  });
}

void gateway_node::count_media_jobs() {
  const std::lock_guard lock{mutex_};
  waiting_media_jobs_ = media_->jobs.waiting();
  if (std::exchange(media_jobs_, media_->jobs.size()) > 0 && media_jobs_ == 0)
    changed_.notify_all();
}

pb::Topology gateway_node::topology() const {
  std::unique_lock lock{mutex_};
  const auto view = view_;
  lock.unlock();
  auto result = view->members().proto();
  lock.lock();
  for (auto& replica : *result.mutable_replicas()) {
    if (const auto load = loads_.find(replica.id()); load != loads_.end())
      *replica.mutable_load() = load->second;
    if (replica.id() == context_->id()) {
      replica.mutable_load()->set_active_requests(in_flight_.size() + media_jobs_);
      replica.mutable_load()->set_queued_requests(waiting_media_jobs_);
    }
    if (draining_)
      replica.set_state(pb::Replica::DRAINING);
  }
  return result;
}

void gateway_node::configure(const pb::GatewaySettings& settings) {
  const std::lock_guard lock{mutex_};
  max_sequences_ = settings.max_sequences();
  context_->post([this, settings] {
    tracker_.configure(settings);
    media_->configure(settings);
  });
}

absl::Status gateway_node::can_serve(const std::string& model) const {
  const std::lock_guard lock{mutex_};
  if (draining_)
    return shutting_down();
  const auto known = view_->of(model);
  return (known.usable && known.may_come) || known.sleeps || known.wakes ? absl::OkStatus() : view_->no_path(model);
}

bool gateway_node::await(const std::function<bool(const dynamo::topology&)>& condition, time_point deadline,
                         const std::stop_token& stop) const {
  const auto wake = [this] {
    const std::lock_guard lock{mutex_};
    changed_.notify_all();
  };
  const std::stop_callback on_stop{stop, wake};
  std::unique_lock lock{mutex_};
  changed_.wait_until(lock, deadline, [&] { return stop.stop_requested() || condition(view_->members()); });
  return condition(view_->members());
}

void gateway_node::drain(std::chrono::milliseconds timeout) {
  std::unique_lock lock{mutex_};
  draining_ = true;
  context_->post([this] {
    tracker_.drop_idle([](replica_id) { return true; });
    media_->admission = shutting_down();
  });
  if (!in_flight_.empty())
    spdlog::info("stopping: {} running sequences have {}ms to finish", in_flight_.size(), timeout.count());
  changed_.wait_for(lock, timeout, [this] { return in_flight_.empty() && media_jobs_ == 0; });
  // Also when none is left, since the actor may still be delivering a last token.
  context_->post([this] {
    tracker_.fail_all(shutting_down());
    media_->jobs.fail_all(shutting_down());
    const std::lock_guard finished{mutex_};
    drained_ = true;
    changed_.notify_all();
  });
  changed_.wait(lock, [this] { return drained_; });
}

void gateway_node::free_place(sequence_id id) {
  const std::lock_guard lock{mutex_};
  idle_in_flight_.erase(id);
  if (in_flight_.erase(id) > 0 && in_flight_.empty())
    changed_.notify_all();
}

}  // namespace dynamo
