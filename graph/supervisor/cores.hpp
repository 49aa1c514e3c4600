#pragma once

#include <limits>
#include <span>
#include <vector>

#include "engine/executor.hpp"
#include "graph/supervisor/machine.hpp"

namespace dynamo {

/// The processors that this process may use.
struct host_cores {
  std::vector<std::vector<int>> cores;          ///< The logical CPUs of each physical core.
  int quota = std::numeric_limits<int>::max();  ///< Cores' worth of time that its control group allows.
  numa_layout numa;

  static host_cores detect();
};

/// Shares the cores out among workers, given the threads that each asks for; 0 asks for an even part of what is left.
/// Workers get cores of their own, or if there are too few, none of them may spin.
std::vector<cpu_share> share_cores(const host_cores& host, std::span<const int> wanted_threads);

}  // namespace dynamo
