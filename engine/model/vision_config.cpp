#include "engine/model/vision_config.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <tuple>

#include "engine/model/config.hpp"
#include "engine/model/field_reader.hpp"

namespace dynamo {
namespace {

// Within these, no size that is derived from them overflows.
constexpr int max_layers = 1 << 8;
constexpr int max_width = 1 << 14;
constexpr int max_inner_width = 1 << 17;
constexpr int max_head_size = 1 << 10;
constexpr int max_side = 1 << 8;
constexpr int max_merge_side = 16;
constexpr int max_frames = 16;

nonlinearity read_activation(const field_reader& tower) {
  const auto name = tower.text("hidden_act", "gelu_pytorch_tanh");
  if (name == "gelu")
    return nonlinearity::gelu_erf;
  if (name != "gelu_pytorch_tanh" && name != "gelu_new")
    tower.refuse(invalid("the vision tower's activation {} is not supported; only GELU is", in_quotes(name)));
  return nonlinearity::gelu_tanh;
}

void read_idefics3(const field_reader& fields, const field_reader& tower, vision_config& config) {
  config.layers = tower.integer("num_hidden_layers", 1, max_layers, 12);
  config.intermediate_size = tower.integer("intermediate_size", 1, max_inner_width, 3072);
  config.heads = tower.integer("num_attention_heads", 1, max_width, 16);
  config.patch_size = tower.integer("patch_size", 1, max_side, 32);
  config.position_side = tower.integer("image_size", 1, max_side * max_side, 224) / config.patch_size;
  config.merge_side = fields.integer("scale_factor", 1, max_merge_side, 2);
  config.norm_epsilon = static_cast<float>(tower.positive("layer_norm_eps", 1e-6));
  tower.integer("num_channels", vision_config::channels, vision_config::channels, vision_config::channels);
}

void read_qwen3_vl(const field_reader& tower, const model_config& text, vision_config& config) {
  config.layers = tower.integer("depth", 1, max_layers, 27);
  config.intermediate_size = tower.integer("intermediate_size", 1, max_inner_width, 4304);
  config.heads = tower.integer("num_heads", 1, max_width, 16);
  config.patch_size = tower.integer("patch_size", 1, max_side, 16);
  config.frames = tower.integer("temporal_patch_size", 1, max_frames, 2);
  config.merge_side = tower.integer("spatial_merge_size", 1, max_merge_side, 2);
  config.norm_epsilon = 1e-6F;
  config.rope_theta = static_cast<float>(tower.nested("rope_parameters").positive("rope_theta", 10000));
  config.deepstack_layers = tower.integers("deepstack_visual_indexes", 0, max_layers, {8, 16, 24});
  tower.integer("in_channels", vision_config::channels, vision_config::channels, vision_config::channels);

  const int positions = tower.integer("num_position_embeddings", 1, max_side * max_side, 2304);
  config.position_side = static_cast<int>(std::sqrt(positions));
  if (config.position_side * config.position_side != positions)
    tower.refuse(invalid("num_position_embeddings must be a square number"));
  if (tower.integer("out_hidden_size", 1, max_inner_width, 3584) != text.hidden_size)
    tower.refuse(invalid("out_hidden_size must be the hidden_size of text_config"));
  if (const auto type = tower.nested("rope_parameters").text("rope_type", "axial");
      type != "axial" && type != "default")
    tower.refuse(invalid("the vision tower's RoPE type {} is not supported", in_quotes(type)));
}

}  // namespace

vision_config read_vision_config(const field_reader& fields, vision_family family, const model_config& text) {
  const auto tower = fields.nested("vision_config");
  vision_config config{.family = family,
                       .hidden_size = tower.integer("hidden_size", 1, max_width, 1152),
                       .activation = read_activation(tower)};
  if (family == vision_family::idefics3)
    read_idefics3(fields, tower, config);
  else
    read_qwen3_vl(tower, text, config);
  fields.refuse(check_vision_config(config, text.layers));
  return config;
}

absl::Status check_vision_config(const vision_config& config, int decoder_layers) {
  for (const auto& [name, size, most] : {std::tuple{"depth", config.layers, max_layers},
                                         {"width", config.hidden_size, max_width},
                                         {"inner width", config.intermediate_size, max_inner_width},
                                         {"number of heads", config.heads, config.hidden_size},
                                         {"patch size", config.patch_size, max_side},
                                         {"number of frames", config.frames, max_frames},
                                         {"side in patches", config.position_side, max_side},
                                         {"merge size", config.merge_side, max_merge_side}}) {
    if (size < 1 || size > most)
      return invalid("the vision tower's {} must be from 1 to {}, not {}", name, most, size);
  }
  if (config.family > vision_family::qwen3_vl || config.activation > nonlinearity::gelu_erf)
    return invalid("the vision tower is of an unknown kind");
  if (config.hidden_size % config.heads != 0 || config.head_size() > max_head_size)
    return invalid("the vision tower's hidden_size must divide into heads of at most {}", max_head_size);
  if (config.rope_theta != 0 && config.head_size() % 4 != 0)
    return invalid("the vision tower's head size must be a multiple of 4, not {}", config.head_size());
  if (config.is_tiled() && config.position_side % config.merge_side != 0)
    return invalid("scale_factor must divide the {} patches of a tile's side", config.position_side);
  const auto& taps = config.deepstack_layers;
  if (std::ranges::adjacent_find(taps, std::greater_equal{}) != taps.end() ||
      (!taps.empty() && (taps.front() < 0 || taps.back() >= config.layers)))
    return invalid("deepstack_visual_indexes must be ascending layers of the vision tower");
  if (std::ssize(taps) >= decoder_layers)
    return invalid("deepstack_visual_indexes must be fewer than the decoder's layers");
  return absl::OkStatus();
}

}  // namespace dynamo
