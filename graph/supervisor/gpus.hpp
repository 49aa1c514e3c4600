/// Which of a host's workers run on which of its GPUs.
#pragma once

#include <span>
#include <vector>

#include "graph/supervisor/host_plan.hpp"

namespace dynamo {

/// Turns each `device: auto` into a GPU or the CPU, and refuses a device that the host lacks. `gpus` counts those that
/// can be used, or says why none can; it is not called for a host that wants none. External engines bring their
/// own CUDA, so they have `engine_gpus` instead.
absl::Status settle_devices(host_plan& plan, const std::function<absl::StatusOr<int>()>& gpus, bool can_start_children,
                            int engine_gpus = 0);

/// A run of GPUs for one replica's ranks: the one that the node names, or else the least used. `users` has a count for
/// each GPU of the host.
std::vector<int> choose_gpus(const pb::NodeSpec& node, std::span<const int> users);

/// Those of this host.
absl::StatusOr<int> count_gpus();

}  // namespace dynamo
