#include "engine/model/packed_model.hpp"

#include <algorithm>
#include <utility>

#include "engine/model/vision_weights.hpp"
#include "transport/proto/weights.pb.h"

namespace dynamo {
namespace {

constexpr std::size_t cache_line_bytes = 64;

/// What the names of the decoder's tensors start with.
std::string text_prefix(const model_config& config) {
  if (!config.vision)
    return "model.";
  return config.vision->family == vision_family::idefics3 ? "model.text_model." : "model.language_model.";
}

void list_layer(const model_config& config, int index, std::vector<weight_entry>& all) {
  struct module {
    std::string_view name;
    int rows;
  };
  const auto add = [&](std::string_view name, std::string_view suffix, const std::vector<module>& modules,
                       int columns = 0) {
    auto& entry = all.emplace_back(weight_entry{.name = fmt::format("{}.{}", index, name), .columns = columns});
    for (const auto& each : modules)
      entry.parts.push_back(
          {fmt::format("{}layers.{}.{}.{}", text_prefix(config), index, each.name, suffix), each.rows});
  };
  const int hidden = config.hidden_size;
  const int inner = config.intermediate_size;
  const int queries = config.heads * config.head_size;
  const int keys = config.kv_heads * config.head_size;
  const std::vector<module> qkv{{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}};
  const std::vector<module> output{{"self_attn.o_proj", hidden}};
  const std::vector<module> gate_up{{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}};
  const std::vector<module> down{{"mlp.down_proj", hidden}};

  add("attention_norm", "weight", {{"input_layernorm", hidden}});
  add("qkv", "weight", qkv, hidden);
  add("output", "weight", output, queries);
  add("mlp_norm", "weight", {{"post_attention_layernorm", hidden}});
  add("gate_up", "weight", gate_up, hidden);
  all.back().gated = true;
  add("down", "weight", down, inner);
  if (config.qk_norm) {
    add("query_norm", "weight", {{"self_attn.q_norm", config.head_size}});
    add("key_norm", "weight", {{"self_attn.k_norm", config.head_size}});
  }
  if (config.qkv_bias)
    add("qkv.bias", "bias", qkv);
  if (config.output_bias)
    add("output.bias", "bias", output);
  if (config.mlp_bias) {
    add("gate_up.bias", "bias", gate_up);
    add("down.bias", "bias", down);
  }
}

pb::VisionTower to_proto(const vision_config& config) {
  pb::VisionTower shape;
  shape.set_family(static_cast<std::uint32_t>(config.family));
  shape.set_layers(config.layers);
  shape.set_hidden_size(config.hidden_size);
  shape.set_intermediate_size(config.intermediate_size);
  shape.set_heads(config.heads);
  shape.set_patch_size(config.patch_size);
  shape.set_frames(config.frames);
  shape.set_position_side(config.position_side);
  shape.set_merge_side(config.merge_side);
  shape.set_norm_epsilon(config.norm_epsilon);
  shape.set_activation(static_cast<std::uint32_t>(config.activation));
  shape.set_rope_theta(config.rope_theta);
  shape.mutable_deepstack_layers()->Assign(config.deepstack_layers.begin(), config.deepstack_layers.end());
  return shape;
}

vision_config from_proto(const pb::VisionTower& shape) {
  return {.family = static_cast<vision_family>(shape.family()),
          .layers = shape.layers(),
          .hidden_size = shape.hidden_size(),
          .intermediate_size = shape.intermediate_size(),
          .heads = shape.heads(),
          .patch_size = shape.patch_size(),
          .frames = shape.frames(),
          .position_side = shape.position_side(),
          .merge_side = shape.merge_side(),
          .norm_epsilon = shape.norm_epsilon(),
          .activation = static_cast<nonlinearity>(shape.activation()),
          .rope_theta = shape.rope_theta(),
          .deepstack_layers = {shape.deepstack_layers().begin(), shape.deepstack_layers().end()}};
}

pb::Architecture to_proto(const model_config& config) {
  pb::Architecture shape;
  shape.set_context_length(config.context_length);
  shape.set_vocab_size(config.vocab_size);
  shape.set_hidden_size(config.hidden_size);
  shape.set_intermediate_size(config.intermediate_size);
  shape.set_heads(config.heads);
  shape.set_kv_heads(config.kv_heads);
  shape.set_head_size(config.head_size);
  shape.set_norm_epsilon(config.norm_epsilon);
  shape.set_tied_embeddings(config.tied_embeddings);
  shape.set_qkv_bias(config.qkv_bias);
  shape.set_output_bias(config.output_bias);
  shape.set_mlp_bias(config.mlp_bias);
  shape.set_qk_norm(config.qk_norm);
  shape.mutable_windows()->Assign(config.windows.begin(), config.windows.end());
  shape.mutable_rope_frequencies()->Assign(config.rope.frequencies.begin(), config.rope.frequencies.end());
  shape.set_rope_amplitude(config.rope.amplitude);
  shape.mutable_rope_axes()->Assign(config.rope.axes.begin(), config.rope.axes.end());
  if (config.vision)
    *shape.mutable_vision() = to_proto(*config.vision);
  return shape;
}

model_config from_proto(const pb::Architecture& shape) {
  return {.context_length = shape.context_length(),
          .vocab_size = shape.vocab_size(),
          .layers = shape.windows_size(),
          .hidden_size = shape.hidden_size(),
          .intermediate_size = shape.intermediate_size(),
          .heads = shape.heads(),
          .kv_heads = shape.kv_heads(),
          .head_size = shape.head_size(),
          .norm_epsilon = shape.norm_epsilon(),
          .tied_embeddings = shape.tied_embeddings(),
          .qkv_bias = shape.qkv_bias(),
          .output_bias = shape.output_bias(),
          .mlp_bias = shape.mlp_bias(),
          .qk_norm = shape.qk_norm(),
          .windows = {shape.windows().begin(), shape.windows().end()},
          .rope = {{shape.rope_frequencies().begin(), shape.rope_frequencies().end()},
                   shape.rope_amplitude(),
                   {shape.rope_axes().begin(), shape.rope_axes().end()}},
          .vision = shape.has_vision() ? std::optional{from_proto(shape.vision())} : std::nullopt};
}

}  // namespace

matrix_spec weight_entry::spec() const {
  matrix_spec whole{.type = type, .columns = columns, .gated = gated, .finish = finish};
  for (const auto& each : parts)
    whole.rows += each.rows;
  return whole;
}

std::vector<weight_entry> list_weights(const model_config& config) {
  std::vector<weight_entry> all;
  all.push_back({"embeddings", {{text_prefix(config) + "embed_tokens.weight", config.vocab_size}}, config.hidden_size});
  for (int index = 0; index < config.layers; ++index)
    list_layer(config, index, all);
  all.push_back({"final_norm", {{text_prefix(config) + "norm.weight", config.hidden_size}}});
  if (!config.tied_embeddings)
    all.push_back({"head", {{"lm_head.weight", config.vocab_size}}, config.hidden_size});
  if (config.vision)
    list_vision_weights(*config.vision, config.hidden_size, all);
  return all;
}

std::size_t place_weights(std::vector<weight_entry>& weights, const backend& device) {
  std::size_t end = packed_model::fingerprint_bytes;
  for (auto& entry : weights) {
    entry.offset = (end + cache_line_bytes - 1) / cache_line_bytes * cache_line_bytes;
    entry.bytes = entry.columns == 0 ? entry.spec().rows * sizeof(float) : device.packed_bytes(entry.spec());
    end = entry.offset + entry.bytes;
  }
  return end;
}

std::string packed_layout(const backend& device) {
  return fmt::format("version {}, {}", packed_model::version, device.matrix_layout());
}

std::string architecture_bytes(const model_config& config) {
  return to_proto(config).SerializeAsString();
}

std::string make_manifest(const model_config& config, const std::vector<weight_entry>& weights, const backend& device) {
  pb::WeightsManifest manifest;
  manifest.set_layout(packed_layout(device));
  *manifest.mutable_architecture() = to_proto(config);
  for (const auto& entry : weights)
    manifest.add_types(static_cast<std::uint32_t>(entry.type));
  return manifest.SerializeAsString();
}

absl::StatusOr<packed_model> packed_model::open(snapshot image, const backend& device) {
  const auto malformed = [] { return absl::DataLossError("the packed weights do not fit their manifest"); };
  pb::WeightsManifest manifest;
  if (!manifest.ParseFromString(std::string{image.manifest}))
    return malformed();
  if (manifest.layout() != packed_layout(device))
    return make_error(absl::StatusCode::kFailedPrecondition, "the weights are packed for another back end");
  packed_model model;
  model.config_ = from_proto(manifest.architecture());
  if (!is_within_limits(model.config_))
    return malformed();
  model.weights_ = list_weights(model.config_);
  if (manifest.types_size() != std::ssize(model.weights_))
    return malformed();
  for (int index = 0; auto& entry : model.weights_) {
    const auto type = manifest.types(index++);
    if (type > static_cast<std::uint32_t>(dtype::bf16))
      return malformed();
    entry.type = static_cast<dtype>(type);
  }
  if (place_weights(model.weights_, device) != image.payload.size())
    return malformed();
  std::ranges::sort(model.weights_, {}, &weight_entry::name);
  model.image_ = std::move(image);
  return model;
}

std::string packed_model::fingerprint() const {
  return {reinterpret_cast<const char*>(image_.payload.data()), fingerprint_bytes};
}

const weight_entry* packed_model::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(weights_, name, std::less{}, &weight_entry::name);
  return found != weights_.end() && found->name == name ? &*found : nullptr;
}

dtype packed_model::type_of(std::string_view name) const {
  const auto* entry = find(name);
  DYNAMO_ASSERT(entry != nullptr);
  return entry->type;
}

absl::StatusOr<std::unique_ptr<device_matrix>> packed_model::matrix(std::string_view name, backend& device) const {
  const auto* entry = find(name);
  if (entry == nullptr)
    return nullptr;
  return device.make_matrix(entry->spec(), image_.payload.subspan(entry->offset, entry->bytes));
}

absl::StatusOr<std::unique_ptr<device_vector>> packed_model::vector(std::string_view name, backend& device) const {
  const auto* entry = find(name);
  if (entry == nullptr)
    return nullptr;
  const auto* values = reinterpret_cast<const float*>(&image_.payload[entry->offset]);
  return device.make_vector({values, entry->bytes / sizeof(float)});
}

}  // namespace dynamo
