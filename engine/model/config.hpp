#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "engine/model/vision_config.hpp"

namespace dynamo {

/// Rotary position embedding, with any scaling applied.
struct rope_config {
  std::vector<float> frequencies;  ///< Radians per position, one for each pair of a head's elements.
  float amplitude = 1;             ///< Multiplies sines and cosines.
  std::vector<int> axes;  ///< For each pair, whether time (0), height (1) or width (2) turns it. Empty if all are 0.
};

/// Unscaled, for the pairs of that many elements.
std::vector<float> rope_frequencies(double theta, int elements);

/// What a model folder's config.json and generation_config.json say, with each family's defaults filled in.
struct model_config {
  int context_length = 0;
  int vocab_size = 0;
  std::vector<token_id> eos_tokens;  ///< Those of both files, ascending.

  int layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  std::vector<int> windows;  ///< For each layer, how many positions a token sees, its own included; 0 is all.
  rope_config rope;
  std::optional<vision_config> vision;

  /// The floats that stand for one token of an image.
  int embedding_width() const { return vision ? hidden_size * vision->levels() : 0; }
};

/// Refuses, by name, whatever the native engine would compute wrongly.
absl::StatusOr<model_config> load_model_config(const std::filesystem::path& folder);

/// Whether its sizes are ones that `load_model_config` could have given.
bool is_within_limits(const model_config& config);

}  // namespace dynamo
