#pragma once

#include <cstdint>
#include <vector>

#include "base/status.hpp"
#include "kernels/nonlinearity.hpp"

namespace dynamo {

class field_reader;
struct model_config;

/// Snapshots hold these numbers.
enum class vision_family : std::uint8_t { idefics3, qwen3_vl };

/// A vision tower, and what connects it to the decoder.
struct vision_config {
  static constexpr int channels = 3;

  vision_family family = vision_family::idefics3;
  int layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int heads = 0;
  int patch_size = 0;
  int frames = 1;         ///< A patch holds this many copies of its pixels.
  int position_side = 0;  ///< The learnt positions are a square of this many patches.
  int merge_side = 0;     ///< A square of this many patches makes one token.
  float norm_epsilon = 0;
  nonlinearity activation = nonlinearity::none;
  float rope_theta = 0;  ///< 0 for a tower with no rotary embedding.

  /// The tower's layers whose outputs are added to those of the decoder's first layers, ascending.
  std::vector<int> deepstack_layers;

  int head_size() const { return hidden_size / heads; }
  int patch_values() const { return channels * frames * patch_size * patch_size; }
  int patches_per_token() const { return merge_side * merge_side; }
  int merged_size() const { return hidden_size * patches_per_token(); }
  int levels() const { return 1 + static_cast<int>(deepstack_layers.size()); }

  /// Then every grid is the square of the learnt positions. Otherwise an image is one grid of any shape.
  bool is_tiled() const { return family == vision_family::idefics3; }
};

/// `fields` are the top level of config.json, and `text` is what has been read of the decoder.
vision_config read_vision_config(const field_reader& fields, vision_family family, const model_config& text);

/// Why its sizes cannot run.
absl::Status check_vision_config(const vision_config& config, int decoder_layers);

}  // namespace dynamo
