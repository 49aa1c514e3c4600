#pragma once

#include <string>

#include "engine/model/packed_model.hpp"

namespace dynamo {

/// How this host would run a model's vision tower.
struct tower_precision {
  std::string bf16_unit;  ///< Empty for float32.

  /// The weights' own, marked if the tower is in bf16. KV depends on embeddings, so workers give this one too.
  std::string fingerprint;
};

/// bf16 if the tower's weights are and the CPU multiplies them faster, unless DYNAMO_TOWER_DTYPE is f32.
absl::StatusOr<tower_precision> choose_tower_precision(const packed_model& weights, bool is_on_gpu = false);

}  // namespace dynamo
