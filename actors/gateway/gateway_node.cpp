#include "actors/gateway/gateway_node.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "engine/kv/block_pool.hpp"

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
    max_prompt_tokens_ = 0;
    for (const auto* router : members.with_role(pb::ROUTER))
      for (const auto& way : members.routes_from(*router))
        max_prompt_tokens_ = std::max(max_prompt_tokens_, way.max_prompt_tokens);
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
    case pb::ToGateway::kAssigned:
    case pb::ToGateway::kSetback:
    case pb::ToGateway::BODY_NOT_SET:
      break;
  }
}

absl::Status gateway_node::submit(std::vector<submission> choices) {
  const std::lock_guard lock{mutex_};
  if (draining_)
    return shutting_down();
  if (!has_path_)
    return dynamo::topology{members_}.no_path();
  for (const auto& choice : choices)
    DYNAMO_RETURN_IF_ERROR(check_fits_pool(choice.sequence.prompt_size(), max_prompt_tokens_));
  if (in_flight_.size() + choices.size() > max_sequences_)
    return make_error(
        choices.size() > max_sequences_ ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kResourceExhausted,
        "the request would pass the limit of {} sequences in flight (the gateway's max_sequences)", max_sequences_);
  for (const auto& choice : choices)
    in_flight_.insert(choice.sequence.id());
  // Posted under the lock, so that it reaches the actor before the end of a drain does.
  context_->post([this, choices = std::move(choices)]() mutable {
    for (auto& choice : choices)
      tracker_.submit(std::move(choice.sequence), [this, on_update = std::move(choice.on_update)](const auto& update) {
        // First, so that a client who has its last token finds the place free.
        if (update.finish() != pb::UNFINISHED)
          free_place(update.id());
        on_update(update);
      });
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

pb::Topology gateway_node::topology() const {
  const std::lock_guard lock{mutex_};
  auto result = members_;
  for (auto& replica : *result.mutable_replicas()) {
    if (const auto load = loads_.find(replica.id()); load != loads_.end())
      *replica.mutable_load() = load->second;
    if (replica.id() == context_->id())
      replica.mutable_load()->set_active_requests(in_flight_.size());
    if (draining_)
      replica.set_state(pb::Replica::DRAINING);
  }
  return result;
}

void gateway_node::configure(const pb::GatewaySettings& settings) {
  const std::lock_guard lock{mutex_};
  max_sequences_ = settings.max_sequences();
}

absl::Status gateway_node::can_serve(const std::string& /*model*/) const {
  const std::lock_guard lock{mutex_};
  if (draining_)
    return shutting_down();
  return has_path_ ? absl::OkStatus() : dynamo::topology{members_}.no_path();
}

void gateway_node::await(const std::function<bool(const dynamo::topology&)>& condition) const {
  std::unique_lock lock{mutex_};
  changed_.wait(lock, [&] { return condition(dynamo::topology{members_}); });
}

void gateway_node::await_topology(std::uint64_t version) const {
  std::unique_lock lock{mutex_};
  changed_.wait(lock, [&] { return members_.version() >= version; });
}

void gateway_node::drain(std::chrono::milliseconds timeout) {
  std::unique_lock lock{mutex_};
  draining_ = true;
  if (!in_flight_.empty())
    spdlog::info("stopping: {} running sequences have {}ms to finish", in_flight_.size(), timeout.count());
  changed_.wait_for(lock, timeout, [this] { return in_flight_.empty(); });
  // Also when none is left, since the actor may still be delivering a last token.
  context_->post([this] {
    tracker_.fail_all(shutting_down());
    const std::lock_guard finished{mutex_};
    drained_ = true;
    changed_.notify_all();
  });
  changed_.wait(lock, [this] { return drained_; });
}

void gateway_node::free_place(sequence_id id) {
  const std::lock_guard lock{mutex_};
  if (in_flight_.erase(id) > 0 && in_flight_.empty())
    changed_.notify_all();
}

}  // namespace dynamo
