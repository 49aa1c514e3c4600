#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// What the router has sent to a worker and not yet seen released. It is booked at the moment of choice, so a burst
/// spreads out before any worker has reported.
struct booked_load {
  int sequences = 0;
  std::int64_t prompt_tokens = 0;
  std::uint64_t last_booking = 0;  ///< A serial number; higher is more recent.
};

struct worker_view {
  replica_id id = 0;
  booked_load load;
};

/// One way through the workers, along declared edges.
struct route {
  worker_view prefill;  ///< Its id is 0 if the decode worker computes the prompt itself.
  worker_view decode;
};

class routing_policy {
public:
  virtual ~routing_policy() = default;

  /// Picks one of `routes`, which is not empty.
  virtual const route& choose(const pb::Sequence& sequence, std::span<const route> routes, time_point now) = 0;
};

absl::StatusOr<std::unique_ptr<routing_policy>> make_routing_policy(std::string_view name);

}  // namespace dynamo
