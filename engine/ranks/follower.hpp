#pragma once

#include "engine/executor.hpp"
#include "engine/ranks/rank_group.hpp"
#include "transport/bulk.hpp"

namespace dynamo {

/// Obeys the first rank until it is lost, and says why. `transport` has the pool of `device`.
absl::Status follow_leader(rank_group& group, std::unique_ptr<executor> device,
                           std::unique_ptr<bulk_transport> transport);

}  // namespace dynamo
