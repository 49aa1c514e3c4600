#include "actors/encoder/encode_service.hpp"

#include <utility>

namespace dynamo {

absl::StatusOr<std::unique_ptr<hosted_tower>> hosted_tower::make(std::unique_ptr<vision_executor> device,
                                                                 const pb::WorkerSettings& settings,
                                                                 bool holds_values) {
  DYNAMO_ASSIGN_OR_RETURN(auto queue,
                          encode_queue::make(device->info(), settings.embedding_cache_bytes(), holds_values));
  return std::make_unique<hosted_tower>(hosted_tower{std::move(queue), std::move(device)});
}

encode_service::encode_service(node_context& context, const pb::WorkerSettings& settings,
                               std::unique_ptr<hosted_tower> tower, poster post)
    : context_{context},
      post_{std::move(post)},
      watchdog_{context, std::chrono::milliseconds{settings.step_timeout_ms()}, "step_timeout"},
      tower_{std::move(tower)} {}

void encode_service::on_topology() {
  queue().drop_gateways([this](replica_id gateway) { return !context_.members().has(gateway); });
}

void encode_service::want(replica_id worker, const pb::EmbeddingWant& wanted) {
  queue().want(worker, wanted, context_.now());
  if (!context_.members().has(wanted.gateway()))
    on_topology();
}

void encode_service::on_file(replica_id from, pb::ImageFile& file) {
  queue().on_file(from, file.key(), std::move(*file.mutable_content()));
}

void encode_service::ask_for_files() {
  for (const auto& ask : queue().take_asks())
    tell<pb::ToGateway>(context_, ask.gateway, [&](auto& message) { message.set_image_wanted(ask.key); });
}

bool encode_service::launch(int most_tokens) {
  if (running_ || !queue().has_work())
    return false;
  const auto started = context_.now();
  auto tasks = queue().plan_launch(most_tokens, started);
  if (tasks.empty())
    return false;
  running_ = true;
  const auto& first = tasks.front()->image;
  const bool is_untiled = first.grid_width() > 0;
  watchdog_.on_launch(is_untiled ? (static_cast<int>(first.tokens()) - 1) / info().batch_tokens + 1 : 1);
  tower_->device->launch(std::move(tasks), most_tokens, [this, started](const absl::Status& status) {
    post_([this, started, status] {
      watchdog_.on_completion();
      if (!status.ok()) {
        // The launch stays in flight, so no other starts before the supervisor ends this replica.
        context_.report_failure(status);
        return;
      }
      running_ = false;
      queue().complete_launch(to_seconds(context_.now() - started));
    });
  });
  return true;
}

}  // namespace dynamo
