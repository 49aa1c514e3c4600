#pragma once

#include <memory>

#include "engine/kv/eviction/eviction_policy.hpp"

namespace dynamo {

/// Evicts the block that promises the fewest hits for the time that it would take up room, as learnt from the traffic.
std::unique_ptr<eviction_policy> make_reuse_policy();

}  // namespace dynamo
