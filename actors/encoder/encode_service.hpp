#pragma once

#include <functional>
#include <memory>

#include "actors/encoder/encode_queue.hpp"
#include "actors/node.hpp"
#include "actors/watchdog.hpp"

namespace dynamo {

/// A vision tower with its queue and cache.
struct hosted_tower {
  static absl::StatusOr<std::unique_ptr<hosted_tower>> make(std::unique_ptr<vision_executor> device,
                                                            const pb::WorkerSettings& settings, bool holds_values);

  encode_queue queue;
  std::unique_ptr<vision_executor> device;
};

/// Runs a tower for the actor that hosts it, an encoder or a worker: it gets the files, and launches and watches the
/// work.
class encode_service {
public:
  /// From any thread, runs a task on the actor, which then looks at the queue's news.
  using poster = std::function<void(std::function<void()>)>;

  encode_service(node_context& context, const pb::WorkerSettings& settings, std::unique_ptr<hosted_tower> tower,
                 poster post);

  const vision_info& info() const { return tower_->device->info(); }
  encode_queue& queue() { return tower_->queue; }
  const encode_queue& queue() const { return tower_->queue; }
  bool is_running() const { return running_; }

  void on_topology();
  void want(replica_id worker, const pb::EmbeddingWant& wanted);
  void on_file(replica_id from, pb::ImageFile& file);
  void ask_for_files();

  /// False if there is nothing to run, or a launch is in flight.
  bool launch(int most_tokens);

private:
  node_context& context_;
  poster post_;
  watchdog watchdog_;
  bool running_ = false;
  std::unique_ptr<hosted_tower> tower_;  // Last, since its thread uses the rest.
};

}  // namespace dynamo
