#include "engine/model/packed_model.hpp"

#include <algorithm>
#include <utility>

#include "transport/proto/weights.pb.h"

namespace dynamo {
namespace {

constexpr std::size_t cache_line_bytes = 64;

pb::VisionTower shape_of(const vision_config& config) {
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

vision_config config_of(const pb::VisionTower& shape) {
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

pb::LatentAttention shape_of(const latent_config& config) {
  pb::LatentAttention shape;
  shape.set_query_rank(config.query_rank);
  shape.set_kv_rank(config.kv_rank);
  shape.set_rope_size(config.rope_size);
  shape.set_value_size(config.value_size);
  shape.set_score_scale(config.score_scale);
  shape.set_interleaved(config.interleaved);
  return shape;
}

latent_config config_of(const pb::LatentAttention& shape) {
  return {shape.query_rank(), shape.kv_rank(),     shape.rope_size(),
          shape.value_size(), shape.score_scale(), shape.interleaved()};
}

pb::Mixture shape_of(const mixture_config& config) {
  pb::Mixture shape;
  shape.set_experts(config.choice.experts);
  shape.set_active(config.choice.active);
  shape.set_groups(config.choice.groups);
  shape.set_active_groups(config.choice.active_groups);
  shape.set_sigmoid(config.choice.sigmoid);
  shape.set_normalized(config.choice.normalized);
  shape.set_scale(config.choice.scale);
  shape.set_size(config.size);
  shape.set_shared_size(config.shared_size);
  for (const bool has_experts : config.layers)
    shape.add_layers(has_experts);
  shape.set_has_mixtral_names(config.has_mixtral_names);
  return shape;
}

mixture_config config_of(const pb::Mixture& shape) {
  return {.choice = {shape.experts(), shape.active(), shape.groups(), shape.active_groups(), shape.sigmoid(),
                     shape.normalized(), shape.scale()},
          .size = shape.size(),
          .shared_size = shape.shared_size(),
          .layers = {shape.layers().begin(), shape.layers().end()},
          .has_mixtral_names = shape.has_mixtral_names()};
}

pb::Architecture shape_of(const model_config& config) {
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
    *shape.mutable_vision() = shape_of(*config.vision);
  if (config.latent)
    *shape.mutable_latent() = shape_of(*config.latent);
  if (config.mixture)
    *shape.mutable_mixture() = shape_of(*config.mixture);
  return shape;
}

model_config config_of(const pb::Architecture& shape) {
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
          .vision = shape.has_vision() ? std::optional{config_of(shape.vision())} : std::nullopt,
          .latent = shape.has_latent() ? std::optional{config_of(shape.latent())} : std::nullopt,
          .mixture = shape.has_mixture() ? std::optional{config_of(shape.mixture())} : std::nullopt};
}

}  // namespace

std::size_t place_weights(std::vector<weight_entry>& weights, const matrix_packer& device) {
  std::size_t end = packed_model::fingerprint_bytes;
  for (auto& entry : weights) {
    entry.offset = (end + cache_line_bytes - 1) / cache_line_bytes * cache_line_bytes;
    entry.bytes =
        entry.is_vector() ? entry.spec().rows * sizeof(float) : entry.stack * device.packed_bytes(entry.spec());
    end = entry.offset + entry.bytes;
  }
  return end;
}

std::string packed_layout(const matrix_packer& device) {
  return fmt::format("version {}, {}", packed_model::version, device.matrix_layout());
}

std::string architecture_bytes(const model_config& config) {
  return shape_of(config).SerializeAsString();
}

std::string make_manifest(const model_config& config, const model_shard& shard,
                          const std::vector<weight_entry>& weights, const matrix_packer& device) {
  pb::WeightsManifest manifest;
  manifest.set_layout(packed_layout(device));
  *manifest.mutable_architecture() = shape_of(config);
  if (shard.ranks() > 1) {
    auto& part = *manifest.mutable_shard();
    part.set_tensor(shard.tensor);
    part.set_data(shard.data);
    part.set_expert(shard.expert);
    part.set_rank(shard.rank);
  }
  for (const auto& entry : weights)
    manifest.add_types(static_cast<std::uint32_t>(entry.type));
  return manifest.SerializeAsString();
}

absl::StatusOr<packed_model> packed_model::open(snapshot image, const matrix_packer& device) {
  const auto malformed = [] { return absl::DataLossError("the packed weights do not fit their manifest"); };
  pb::WeightsManifest manifest;
  if (!manifest.ParseFromString(std::string{image.manifest}))
    return malformed();
  if (manifest.layout() != packed_layout(device))
    return make_error(absl::StatusCode::kFailedPrecondition, "the weights are packed for another back end");
  packed_model model;
  model.config_ = config_of(manifest.architecture());
  if (const auto& part = manifest.shard(); manifest.has_shard())
    model.shard_ = {part.tensor(), part.data(), part.expert(), part.rank()};
  if (!is_within_limits(model.config_) || !check_shard(model.config_, model.shard_).ok())
    return malformed();
  model.weights_ = list_weights(model.config_, model.shard_);
  if (manifest.types_size() != std::ssize(model.weights_))
    return malformed();
  for (int index = 0; auto& entry : model.weights_) {
    const auto type = manifest.types(index++);
    if (type > static_cast<std::uint32_t>(device.keeps_f8() && entry.can_stay_f8() ? dtype::f8 : dtype::bf16))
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

std::size_t packed_model::vision_bytes() const {
  std::size_t bytes = 0;
  for (const auto& entry : weights_)
    bytes += entry.name.starts_with("vision.") ? entry.bytes : 0;
  return bytes;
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
