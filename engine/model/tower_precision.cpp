#include "engine/model/tower_precision.hpp"

#include <cstdlib>
#include <string_view>

#include "kernels/cpu/backend.hpp"

namespace dynamo {

absl::StatusOr<tower_precision> choose_tower_precision(const packed_model& weights, bool is_on_gpu) {
  if (weights.config().vision && is_on_gpu)
    return tower_precision{"", weights.fingerprint() + "-bf16"};
  if (!weights.config().vision || weights.shard().rank > 0)
    return tower_precision{"", weights.fingerprint()};
  const char* variable = std::getenv("DYNAMO_TOWER_DTYPE");
  const std::string_view wanted = variable == nullptr || *variable == '\0' ? "auto" : variable;
  if (wanted != "auto" && wanted != "f32")
    return invalid("DYNAMO_TOWER_DTYPE must be auto or f32, not {}", wanted);
  const auto unit = wanted == "auto" && weights.type_of("vision.0.qkv") == dtype::bf16 ? fastest_cpu_bf16_unit() : "";
  return tower_precision{unit, weights.fingerprint() + (unit.empty() ? "" : "-bf16")};
}

}  // namespace dynamo
