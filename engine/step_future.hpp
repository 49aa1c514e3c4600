#pragma once

#include <future>
#include <memory>
#include <utility>

#include "engine/executor.hpp"

namespace dynamo {

using step_outcome = absl::StatusOr<std::vector<sample_result>>;
using step_future = std::future<step_outcome>;

/// For a caller that waits for its steps.
inline step_future launch_step(executor& device, const batch_plan& plan) {
  const auto done = std::make_shared<std::promise<step_outcome>>();
  auto outcome = done->get_future();
  device.launch(plan, [done](step_outcome results) { done->set_value(std::move(results)); });
  return outcome;
}

}  // namespace dynamo
