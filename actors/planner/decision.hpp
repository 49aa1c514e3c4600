#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace dynamo {

/// One change to the size of a pool.
struct planner_decision {
  std::string node;
  std::uint32_t before = 0;
  std::uint32_t after = 0;
  std::string switched_from;  ///< The node that gives up a running worker for it, if one does.
  std::string reason;
  bool is_advice = false;  ///< Nothing was changed.

  /// "scales decode from 1 to 2".
  std::string news() const;
};

using decision_observer = std::function<void(const planner_decision&)>;

}  // namespace dynamo
