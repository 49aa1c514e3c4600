/// What the kernel tells of this host's GPUs and memory, without CUDA.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

/// What CUDA_VISIBLE_DEVICES calls each GPU that this process may use. `root` is where /dev, /proc and /sys are.
std::vector<std::string> visible_gpus(const std::filesystem::path& root = "/");

struct numa_layout {
  std::vector<pb::NumaNode> nodes;  ///< Those with processors that this process may use, and only those processors.
  std::vector<std::optional<std::uint32_t>> gpu_homes;  ///< For each visible GPU, the number of its nearest node.

  static numa_layout detect(const std::filesystem::path& root = "/");
};

/// Binds the calling thread, and the threads and processes that it starts, to the launch's NUMA node if it has one.
void bind_to_numa_node(const pb::Launch& launch);

}  // namespace dynamo
