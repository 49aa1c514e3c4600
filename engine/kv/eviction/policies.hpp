#pragma once

#include <memory>

#include "engine/kv/eviction/eviction_policy.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

std::unique_ptr<eviction_policy> make_eviction_policy(pb::Eviction kind, int block_size);

}  // namespace dynamo
