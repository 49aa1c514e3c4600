#pragma once

#include "kernels/backend.hpp"

namespace dynamo {

/// Runs each collective operation on numbers whose outcome is known. Every rank must call it, on a device that has been
/// reserved with `limits`. A communicator may be null.
absl::Status check_collectives(backend& device, const step_limits& limits, communicator* tensor, communicator* data);

}  // namespace dynamo
