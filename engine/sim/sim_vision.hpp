#pragma once

#include <memory>

#include "engine/sim/sim_engine.hpp"
#include "engine/vision_executor.hpp"

namespace dynamo {

/// Only takes time. It reads no file, and its embeddings have no values.
std::unique_ptr<vision_executor> make_sim_vision(const worker_timing& timing, sim_timer timer);

}  // namespace dynamo
