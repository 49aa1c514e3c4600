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
  count_sequences();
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
  count_sequences();
}

void gateway_node::submit(pb::Sequence sequence, observer on_update) {
  std::unique_lock lock{mutex_};
  if (draining_ || arriving_ + tracked_ >= max_sequences_) {
    const auto refusal =
        draining_ ? shutting_down()
                  : make_error(absl::StatusCode::kResourceExhausted,
                               "the server is at its limit of {} sequences in flight (max_sequences)", max_sequences_);
    lock.unlock();
    on_update(failed_update(sequence.id(), refusal));
    return;
  }
  // Posted under the lock, so that it reaches the actor before the end of a drain does.
  ++arriving_;
  context_->post([this, sequence = std::move(sequence), on_update = std::move(on_update)]() mutable {
    tracker_.submit(std::move(sequence), std::move(on_update));
    const std::lock_guard counting{mutex_};
    --arriving_;
    tracked_ = tracker_.size();
    changed_.notify_all();
  });
}

void gateway_node::cancel(sequence_id id) {
  post([this, id] { tracker_.cancel(id); });
}

void gateway_node::set_paused(sequence_id id, bool paused) {
  post([this, id, paused] { tracker_.set_paused(id, paused); });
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
      replica.mutable_load()->set_active_requests(arriving_ + tracked_);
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
  const auto is_idle = [this] { return arriving_ + tracked_ == 0; };
  std::unique_lock lock{mutex_};
  draining_ = true;
  if (changed_.wait_for(lock, timeout, is_idle))
    return;
  post([this] { tracker_.fail_all(shutting_down()); });
  changed_.wait_for(lock, std::chrono::seconds{5}, is_idle);
}

void gateway_node::post(std::function<void()> task) {
  context_->post([this, task = std::move(task)] {
    task();
    count_sequences();
  });
}

void gateway_node::count_sequences() {
  const std::lock_guard lock{mutex_};
  if (std::exchange(tracked_, tracker_.size()) != 0 && tracked_ == 0)
    changed_.notify_all();
}

}  // namespace dynamo
