#include "engine/model/tower_precision.hpp"

#include <cstdlib>
#include <string_view>

#include "kernels/cpu/backend.hpp"

namespace dynamo {

absl::StatusOr<tower_precision> choose_tower_precision(const packed_model& weights) {
  if (!weights.config().vision)
    return tower_precision{false, weights.fingerprint()};
  const char* variable = std::getenv("DYNAMO_TOWER_DTYPE");
  const std::string_view wanted = variable == nullptr || *variable == '\0' ? "auto" : variable;
  if (wanted != "auto" && wanted != "f32")
    return invalid("DYNAMO_TOWER_DTYPE must be auto or f32, not {}", wanted);
  const bool in_bf16 = wanted == "auto" && weights.type_of("vision.0.qkv") == dtype::bf16 && cpu_multiplies_bf16();
  return tower_precision{in_bf16, weights.fingerprint() + (in_bf16 ? "-bf16" : "")};
}

}  // namespace dynamo
