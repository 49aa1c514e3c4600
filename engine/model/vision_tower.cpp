#include "engine/model/vision_tower.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {

absl::StatusOr<vision_tower> vision_tower::make(const packed_model& weights, backend& device, int max_patches) {
  vision_tower tower{weights, device};
  DYNAMO_RETURN_IF_ERROR(tower.take_weights(weights));
  DYNAMO_RETURN_IF_ERROR(tower.make_rotary());
  DYNAMO_RETURN_IF_ERROR(tower.make_workspace(max_patches));
  return tower;
}

vision_tower::vision_tower(const packed_model& weights, backend& device)
    : config_{weights.config().vision.value()},
      text_size_{weights.config().hidden_size},
      device_{&device},
      image_{weights.image()} {}

absl::Status vision_tower::take(const packed_model& weights, const std::string& name, projection& into) const {
  DYNAMO_ASSIGN_OR_RETURN(into.weights, weights.matrix(name, *device_));
  DYNAMO_ASSIGN_OR_RETURN(into.bias, weights.vector(name + ".bias", *device_));
  return absl::OkStatus();
}

absl::Status vision_tower::take(const packed_model& weights, const std::string& name, layer_norm& into) const {
  DYNAMO_ASSIGN_OR_RETURN(into.scale, weights.vector(name, *device_));
  DYNAMO_ASSIGN_OR_RETURN(into.shift, weights.vector(name + ".bias", *device_));
  return absl::OkStatus();
}

absl::Status vision_tower::take_weights(const packed_model& weights) {
  DYNAMO_RETURN_IF_ERROR(take(weights, "vision.patches", patch_embedding_));
  DYNAMO_ASSIGN_OR_RETURN(positions_, weights.matrix("vision.positions", *device_));
  for (int index = 0; index < config_.layers; ++index) {
    const auto prefix = fmt::format("vision.{}.", index);
    auto& next = layers_.emplace_back();
    DYNAMO_RETURN_IF_ERROR(take(weights, prefix + "attention_norm", next.attention_norm));
    DYNAMO_RETURN_IF_ERROR(take(weights, prefix + "qkv", next.qkv));
    DYNAMO_RETURN_IF_ERROR(take(weights, prefix + "output", next.output));
    DYNAMO_RETURN_IF_ERROR(take(weights, prefix + "mlp_norm", next.mlp_norm));
    DYNAMO_RETURN_IF_ERROR(take(weights, prefix + "up", next.up));
    DYNAMO_RETURN_IF_ERROR(take(weights, prefix + "down", next.down));
  }
  DYNAMO_RETURN_IF_ERROR(take(weights, "vision.final_norm", final_norm_));
  for (int level = 0; level < config_.levels(); ++level) {
    const auto prefix = fmt::format("vision.merger.{}.", level);
    auto& next = mergers_.emplace_back();
    DYNAMO_RETURN_IF_ERROR(take(weights, prefix + "norm", next.norm));
    DYNAMO_RETURN_IF_ERROR(take(weights, prefix + "up", next.up));
    DYNAMO_RETURN_IF_ERROR(take(weights, prefix + "down", next.down));
  }
  return absl::OkStatus();
}

/// The first half of a head's pairs turn with the height, and the second half as fast with the width.
absl::Status vision_tower::make_rotary() {
  if (config_.rope_theta == 0)
    return absl::OkStatus();
  std::vector<float> frequencies;
  std::vector<float> axes;
  for (const float axis : {1.0F, 2.0F}) {
    for (const float frequency : rope_frequencies(config_.rope_theta, config_.head_size() / 2)) {
      frequencies.push_back(frequency);
      axes.push_back(axis);
    }
  }
  DYNAMO_ASSIGN_OR_RETURN(frequencies_, device_->make_vector(frequencies));
  DYNAMO_ASSIGN_OR_RETURN(axes_, device_->make_vector(axes));
  return absl::OkStatus();
}

absl::Status vision_tower::make_workspace(int max_patches) {
  max_patches_ = max_patches;
  const int tokens = max_patches / config_.patches_per_token();
  DYNAMO_ASSIGN_OR_RETURN(pixels_, device_->make_activations(max_patches, config_.patch_values()));
  DYNAMO_ASSIGN_OR_RETURN(residual_, device_->make_activations(max_patches, config_.hidden_size, precision::full));
  DYNAMO_ASSIGN_OR_RETURN(x_, device_->make_activations(max_patches, config_.hidden_size));
  DYNAMO_ASSIGN_OR_RETURN(qkv_, device_->make_activations(max_patches, 3 * config_.hidden_size));
  DYNAMO_ASSIGN_OR_RETURN(attended_, device_->make_activations(max_patches, config_.hidden_size));
  DYNAMO_ASSIGN_OR_RETURN(inner_, device_->make_activations(max_patches, config_.intermediate_size));
  DYNAMO_ASSIGN_OR_RETURN(merged_, device_->make_activations(tokens, config_.merged_size()));
  DYNAMO_ASSIGN_OR_RETURN(merged_inner_, device_->make_activations(tokens, config_.merged_size()));
  DYNAMO_ASSIGN_OR_RETURN(level_, device_->make_activations(tokens, text_size_));
  const int widest = std::max({config_.patch_values(), config_.intermediate_size, config_.merged_size()});
  return device_->reserve_patches({max_patches, widest, config_.heads, config_.head_size()});
}

absl::StatusOr<std::vector<float>> vision_tower::encode(const patch_batch& batch) {
  DYNAMO_ASSERT(batch.patches() > 0 && batch.patches() <= max_patches_);
  const std::size_t tokens = batch.patches() / config_.patches_per_token();
  std::vector<std::vector<float>> levels(mergers_.size(), std::vector<float>(tokens * text_size_));

  const auto step = batch.inputs(config_);
  device_->begin_patches(step);
  device_->write(batch.values(), *pixels_);
  project(row_set::all, *pixels_, patch_embedding_, *x_);
  device_->embed_blends(*positions_, *residual_);
  device_->add_and_normalize(row_set::all, *residual_, norm(layers_.front().attention_norm), *x_);
  for (int index = 0, level = 1; index < config_.layers; ++index) {
    run_layer(layers_[index], index + 1 < config_.layers ? layers_[index + 1].attention_norm : final_norm_);
    if (level < config_.levels() && config_.deepstack_layers[level - 1] == index) {
      merge(*residual_, mergers_[level], levels[level]);
      ++level;
    }
  }
  merge(*x_, mergers_.front(), levels.front());
  DYNAMO_RETURN_IF_ERROR(finish_operations(*device_));

  std::vector<float> embeddings;
  embeddings.reserve(levels.size() * tokens * text_size_);
  for (std::size_t token = 0; token < tokens; ++token)
    for (const auto& level : levels)
      embeddings.insert(embeddings.end(), level.data() + token * text_size_, level.data() + (token + 1) * text_size_);
  return embeddings;
}

void vision_tower::project(row_set rows, const activations& in, const projection& by, activations& out) {
  device_->linear(rows, in, *by.weights, by.bias.get(), out);
}

void vision_tower::run_layer(const layer& weights, const layer_norm& next_norm) {
  project(row_set::all, *x_, weights.qkv, *qkv_);
  if (frequencies_)
    device_->rotate_patches(*qkv_, {.frequencies = frequencies_.get(), .axes = axes_.get()});
  device_->attend_in_grids(*qkv_, *attended_);
  project(row_set::all, *attended_, weights.output, *x_);
  device_->add_and_normalize(row_set::all, *residual_, norm(weights.mlp_norm), *x_);
  project(row_set::all, *x_, weights.up, *inner_);
  project(row_set::all, *inner_, weights.down, *x_);
  device_->add_and_normalize(row_set::all, *residual_, norm(next_norm), *x_);
}

void vision_tower::merge(const activations& in, const merger& by, std::span<float> out) {
  device_->merge_patches(in, *merged_);
  if (by.norm.scale)
    device_->normalize(row_set::merged, *merged_, norm(by.norm), *merged_);
  if (by.up.weights)
    project(row_set::merged, *merged_, by.up, *merged_inner_);
  project(row_set::merged, by.up.weights ? *merged_inner_ : *merged_, by.down, *level_);
  device_->read(*level_, out);
}

}  // namespace dynamo
