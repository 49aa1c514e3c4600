#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <vector>

#include "engine/model/text_encoder_config.hpp"
#include "kernels/backend.hpp"

namespace dynamo {

/// A text encoder's weights on a device.
struct text_encoder_weights {
  /// Leaves out the checkpoint's other tensors, such as a pooler or the head of a task. `device` must outlive them.
  static absl::StatusOr<text_encoder_weights> load(const std::filesystem::path& folder,
                                                   const text_encoder_config& config, backend& device);

  struct projection {
    std::unique_ptr<device_matrix> weights;
    std::unique_ptr<device_vector> bias;
  };

  struct layer_norm {
    std::unique_ptr<device_vector> scale;
    std::unique_ptr<device_vector> shift;
  };

  /// Each norm comes after its branch.
  struct layer {
    projection qkv;
    projection output;
    layer_norm attention_norm;
    projection up;
    projection down;
    layer_norm mlp_norm;
  };

  std::vector<std::vector<std::byte>> packed;  ///< The matrices may lie in these.
  std::unique_ptr<device_matrix> embeddings;   ///< Those of tokens, then of positions, then of token types.
  layer_norm embedding_norm;
  std::vector<layer> layers;
};

}  // namespace dynamo
