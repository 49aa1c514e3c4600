#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/pages.hpp"
#include "engine/vision_executor.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

struct hosted_tower;

/// Registered memory that embeddings pass through on their way from an encoder, a piece at a time.
struct landing_area {
  static constexpr std::size_t slots = 16;
  static constexpr std::size_t slot_bytes = std::size_t{2} << 20U;

  memory_block memory;     ///< Null if no bytes move.
  std::size_t offset = 0;  ///< In the worker's registered ranges.

  std::span<std::byte> range() const { return {memory.get(), memory ? slots * slot_bytes : 0}; }
};

/// What a worker gets its embeddings with: a tower of its own, or else a way to read an encoder's.
struct image_hardware {
  /// `device` is null if encoders supply this worker. The landing area is to be registered after `registered_bytes`.
  static absl::StatusOr<image_hardware> make(std::unique_ptr<vision_executor> device,
                                             const pb::WorkerSettings& settings, bool holds_values,
                                             std::size_t registered_bytes);

  image_hardware();
  image_hardware(image_hardware&& other) noexcept;
  image_hardware& operator=(image_hardware&& other) noexcept;
  ~image_hardware();

  std::unique_ptr<hosted_tower> tower;
  landing_area landing;
};

}  // namespace dynamo
