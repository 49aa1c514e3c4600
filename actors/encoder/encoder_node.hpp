#pragma once

#include <functional>
#include <memory>
#include <span>

#include "actors/node.hpp"
#include "engine/vision_executor.hpp"
#include "transport/bulk.hpp"

namespace dynamo {

struct encoder_hardware {
  std::unique_ptr<vision_executor> device;

  /// Registers the memory that the embeddings lie in.
  std::function<absl::StatusOr<std::unique_ptr<bulk_transport>>(std::span<std::byte>)> make_transport;

  bool holds_values = true;  ///< False for a simulated device, whose embeddings have a size but no bytes.
};

/// An encode replica: it turns images into embeddings, keeps them, and lets workers read them. Fills in `record`.
absl::StatusOr<std::shared_ptr<node<pb::ToWorker>>> make_encoder(std::shared_ptr<node_context> context,
                                                                 const pb::WorkerSettings& settings,
                                                                 encoder_hardware hardware, pb::Replica& record);

}  // namespace dynamo
