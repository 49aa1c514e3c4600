#pragma once

#include <cstdint>
#include <string>

#include "actors/gateway/scaler.hpp"

namespace dynamo {

/// What a planner acts through: whoever owns the replica counts. No call waits for a replica.
class fleet {
public:
  virtual ~fleet() = default;

  /// Others may change them too.
  virtual replica_counts counts() = 0;

  /// A replica that is removed drains first.
  virtual absl::Status scale(const std::string& node, std::uint32_t replicas) = 0;

  /// Gives one ready replica of a worker node to another, with its weights and its cache, and changes both counts.
  /// Changes nothing if it fails, as it does for workers that are not alike.
  virtual absl::Status reassign(const std::string& from, const std::string& to) = 0;

  /// Of several planners, only one may act at a time.
  virtual bool is_led_from_here() = 0;
};

}  // namespace dynamo
