#include "engine/model/vision_weights.hpp"

#include <string>
#include <utility>

namespace dynamo {
namespace {

/// Where a family's checkpoints keep each module.
struct module_names {
  std::string patches;
  std::string positions;
  std::string final_norm;
  std::string layers;  ///< The rest are within a layer.
  std::string attention_norm;
  std::vector<std::string> qkv;
  std::string output;
  std::string mlp_norm;
  std::string up;
  std::string down;
};

module_names names_in(vision_family family) {
  if (family == vision_family::idefics3)
    return {.patches = "model.vision_model.embeddings.patch_embedding",
            .positions = "model.vision_model.embeddings.position_embedding",
            .final_norm = "model.vision_model.post_layernorm",
            .layers = "model.vision_model.encoder.layers",
            .attention_norm = "layer_norm1",
            .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
            .output = "self_attn.out_proj",
            .mlp_norm = "layer_norm2",
            .up = "mlp.fc1",
            .down = "mlp.fc2"};
  return {.patches = "model.visual.patch_embed.proj",
          .positions = "model.visual.pos_embed",
          .final_norm = "model.visual.merger.norm",
          .layers = "model.visual.blocks",
          .attention_norm = "norm1",
          .qkv = {"attn.qkv"},
          .output = "attn.proj",
          .mlp_norm = "norm2",
          .up = "mlp.linear_fc1",
          .down = "mlp.linear_fc2"};
}

}  // namespace

void list_vision_weights(const vision_config& config, int text_size, std::vector<weight_entry>& all) {
  // The weight and the bias of modules that share `rows` among them. A norm has no columns.
  const auto add = [&](const std::string& name, const std::vector<std::string>& modules, int rows, int columns = 0,
                       nonlinearity finish = nonlinearity::none) {
    weight_entry weight{.name = "vision." + name, .finish = finish};
    weight_entry bias{.name = weight.name + ".bias"};
    for (const auto& each : modules) {
      weight.parts.push_back({each + ".weight", rows / static_cast<int>(modules.size()), columns});
      bias.parts.push_back({each + ".bias", weight.parts.back().rows});
    }
    all.push_back(std::move(weight));
    all.push_back(std::move(bias));
  };
  const auto names = names_in(config.family);
  const int hidden = config.hidden_size;
  const int merged = config.merged_size();

  add("patches", {names.patches}, hidden, config.patch_values());
  auto& kernel = all[all.size() - 2].kernel;
  kernel.assign(2, config.patch_size);
  if (config.family == vision_family::qwen3_vl)
    kernel.insert(kernel.begin(), config.frames);
  kernel.insert(kernel.begin(), vision_config::channels);
  all.push_back(
      {"vision.positions", {{names.positions + ".weight", config.position_side * config.position_side, hidden}}});

  for (int layer = 0; layer < config.layers; ++layer) {
    const auto ours = fmt::format("{}.", layer);
    const auto theirs = fmt::format("{}.{}.", names.layers, layer);
    auto qkv = names.qkv;
    for (auto& each : qkv)
      each.insert(0, theirs);
    add(ours + "attention_norm", {theirs + names.attention_norm}, hidden);
    add(ours + "qkv", qkv, 3 * hidden, hidden);
    add(ours + "output", {theirs + names.output}, hidden, hidden);
    add(ours + "mlp_norm", {theirs + names.mlp_norm}, hidden);
    add(ours + "up", {theirs + names.up}, config.intermediate_size, hidden, config.activation);
    add(ours + "down", {theirs + names.down}, hidden, config.intermediate_size);
  }
  add("final_norm", {names.final_norm}, hidden);

  if (config.family == vision_family::idefics3) {
    all.push_back({"vision.merger.0.down", {{"model.connector.modality_projection.proj.weight", text_size, merged}}});
    return;
  }
  for (int level = 0; level < config.levels(); ++level) {
    const auto ours = fmt::format("merger.{}.", level);
    const auto theirs =
        level == 0 ? "model.visual.merger." : fmt::format("model.visual.deepstack_merger_list.{}.", level - 1);
    if (level > 0)
      add(ours + "norm", {theirs + "norm"}, merged);
    add(ours + "up", {theirs + "linear_fc1"}, merged, merged, nonlinearity::gelu_erf);
    add(ours + "down", {theirs + "linear_fc2"}, text_size, merged);
  }
}

}  // namespace dynamo
