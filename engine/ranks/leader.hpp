#pragma once

#include <memory>
#include <vector>

#include "engine/executor.hpp"
#include "engine/model/calibration.hpp"
#include "engine/ranks/rank_group.hpp"
#include "transport/bulk.hpp"

namespace dynamo {

/// All the ranks of a replica, as its worker sees them.
struct led_ranks {
  std::unique_ptr<executor> device;  ///< A step ends when it has on every rank. Ending this gives the ranks up.
  std::vector<std::unique_ptr<bulk_transport>> followers;  ///< Their transports.
};

/// `own` is the first rank's executor, which was made with `options`.
absl::StatusOr<led_ranks> lead_ranks(std::shared_ptr<rank_group> group, std::unique_ptr<executor> own,
                                     const executor_options& options, const calibration_options& calibration);

}  // namespace dynamo
