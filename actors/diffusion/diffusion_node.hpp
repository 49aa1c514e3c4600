#pragma once

#include "actors/external/engine_link.hpp"

namespace dynamo::external {

/// A replica that has its server make images and videos, `max_batch` at a time and in the order in which they came.
absl::StatusOr<any_node> make_diffusion_node(front_setup setup);

}  // namespace dynamo::external
