#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "engine/model/rope_config.hpp"
#include "engine/model/vision_config.hpp"
#include "kernels/expert_choice.hpp"

namespace dynamo {

/// DeepSeek's attention, whose cache holds one compressed vector for all heads.
struct latent_config {
  int query_rank = 0;  ///< 0 if queries are not compressed.
  int kv_rank = 0;
  int rope_size = 0;  ///< The last elements of a query's or key's head, which alone turn.
  int value_size = 0;
  float score_scale = 0;
  bool interleaved = false;
};

struct mixture_config {
  expert_choice choice;
  int size = 0;              ///< The inner width of one expert.
  int shared_size = 0;       ///< The same, over those that every token passes.
  std::vector<bool> layers;  ///< Whether each has experts.
  bool has_mixtral_names = false;
};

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
  std::optional<latent_config> latent;
  std::optional<mixture_config> mixture;
  int unused_layers = 0;  ///< They follow the others in the checkpoint, and predict further tokens.

  bool has_experts(int layer) const { return mixture && mixture->layers[layer]; }
  int rope_size() const { return latent ? latent->rope_size : head_size; }

  /// The floats that stand for one token of an image.
  int embedding_width() const { return vision ? hidden_size * vision->levels() : 0; }
};

/// Refuses, by name, whatever the native engine would compute wrongly.
absl::StatusOr<model_config> load_model_config(const std::filesystem::path& folder);

/// Whether its sizes are ones that `load_model_config` could have given.
bool is_within_limits(const model_config& config);

}  // namespace dynamo
