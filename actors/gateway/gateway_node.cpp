#include "actors/gateway/gateway_node.hpp"

#include <utility>

#include "transport/error.hpp"

namespace dynamo {
namespace {

absl::Status shutting_down() {
  return absl::UnavailableError("the server is shutting down");
}

}  // namespace

gateway_node::gateway_node(std::shared_ptr<node_context> context, std::size_t max_sequences)
    : context_{std::move(context)}, max_sequences_{max_sequences}, tracker_{*context_} {}

void gateway_node::on_topology() {
  const auto& members = context_->members();
  {
    const std::lock_guard lock{mutex_};
    members_ = members.proto();
    has_path_ = !members.next_hops(*members.find(context_->id())).empty();
    absl::erase_if(loads_, [&](const auto& entry) { return !members.has(entry.first); });
    changed_.notify_all();
  }
  tracker_.on_topology();
  context_->report_ready();
}

void gateway_node::receive(pb::ToGateway& message) {
  const auto from = message.header().from();
  switch (message.body_case()) {
    case pb::ToGateway::kReport:
      // The load first, so that a client who has its last token finds the blocks free.
      if (message.report().has_load() && context_->members().has(from)) {
        const std::lock_guard lock{mutex_};
        loads_[from] = message.report().load();
      }
      for (auto& update : *message.mutable_report()->mutable_updates())
        tracker_.on_update(from, update);
      break;
    case pb::ToGateway::kLost:
      tracker_.on_lost(message.lost());
      break;
    case pb::ToGateway::BODY_NOT_SET:
      break;
  }
}

void gateway_node::submit(pb::Sequence sequence, observer on_update) {
  std::unique_lock lock{mutex_};
  if (draining_ || in_flight_ >= max_sequences_) {
    const auto refusal =
        draining_ ? shutting_down()
                  : make_error(absl::StatusCode::kResourceExhausted,
                               "the server is at its limit of {} sequences in flight (max_sequences)", max_sequences_);
    lock.unlock();
    on_update(failed_update(sequence.id(), refusal));
    return;
  }
  // The place is free before the client has its last token, so that its next request finds it.
  auto counted = [this, on_update = std::move(on_update)](const pb::SequenceUpdate& update) {
    if (update.finish() != pb::UNFINISHED)
      count_departure();
    on_update(update);
  };
  // Posted under the lock, so that it reaches the actor before the end of a drain does.
  ++in_flight_;
  context_->post([this, sequence = std::move(sequence), counted = std::move(counted)]() mutable {
    tracker_.submit(std::move(sequence), std::move(counted));
  });
}

void gateway_node::cancel(sequence_id id) {
  context_->post([this, id] {
    if (tracker_.cancel(id))
      count_departure();
  });
}

void gateway_node::set_paused(sequence_id id, bool paused) {
  context_->post([this, id, paused] { tracker_.set_paused(id, paused); });
}

bool gateway_node::can_serve() const {
  const std::lock_guard lock{mutex_};
  return has_path_ && !draining_;
}

pb::Topology gateway_node::topology() const {
  const std::lock_guard lock{mutex_};
  auto result = members_;
  for (auto& replica : *result.mutable_replicas()) {
    if (const auto load = loads_.find(replica.id()); load != loads_.end())
      *replica.mutable_load() = load->second;
    if (replica.id() == context_->id())
      replica.mutable_load()->set_active_requests(in_flight_);
    if (draining_)
      replica.set_state(pb::Replica::DRAINING);
  }
  return result;
}

void gateway_node::await_topology(std::uint64_t version) const {
  std::unique_lock lock{mutex_};
  changed_.wait(lock, [&] { return members_.version() >= version; });
}

void gateway_node::drain(std::chrono::milliseconds timeout) {
  std::unique_lock lock{mutex_};
  draining_ = true;
  changed_.wait_for(lock, timeout, [this] { return in_flight_ == 0; });
  // Also when none is left, since the actor may still be delivering a last token.
  context_->post([this] {
    tracker_.fail_all(shutting_down());
    const std::lock_guard finished{mutex_};
    drained_ = true;
    changed_.notify_all();
  });
  changed_.wait(lock, [this] { return drained_; });
}

void gateway_node::count_departure() {
  const std::lock_guard lock{mutex_};
  if (--in_flight_ == 0)
    changed_.notify_all();
}

}  // namespace dynamo
