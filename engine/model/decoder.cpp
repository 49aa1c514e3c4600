#include "engine/model/decoder.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {

absl::StatusOr<decoder> decoder::make(const packed_model& weights, backend& device, const decoder_options& options) {
  decoder model{weights, device};
  DYNAMO_RETURN_IF_ERROR(model.take_weights(weights));
  DYNAMO_RETURN_IF_ERROR(model.make_activations(options));
  return model;
}

decoder::decoder(const packed_model& weights, backend& device)
    : config_{weights.config()}, device_{&device}, image_{weights.image()} {}

absl::Status decoder::take_weights(const packed_model& weights) {
  DYNAMO_ASSIGN_OR_RETURN(embeddings_, weights.matrix("embeddings", *device_));
  for (int index = 0; index < config_.layers; ++index) {
    DYNAMO_ASSIGN_OR_RETURN(layers_.emplace_back(), take_layer(weights, index));
  }
  DYNAMO_ASSIGN_OR_RETURN(final_norm_, weights.vector("final_norm", *device_));
  DYNAMO_ASSIGN_OR_RETURN(head_, weights.matrix("head", *device_));
  DYNAMO_ASSIGN_OR_RETURN(frequencies_, device_->make_vector(config_.rope.frequencies));
  if (const auto& axes = config_.rope.axes; !axes.empty()) {
    DYNAMO_ASSIGN_OR_RETURN(axes_, device_->make_vector(std::vector<float>(axes.begin(), axes.end())));
  }
  return absl::OkStatus();
}

absl::StatusOr<decoder::layer> decoder::take_layer(const packed_model& weights, int index) const {
  layer next;
  for (const auto& [name, scale] : {std::pair{"attention_norm", &next.attention_norm},
                                    {"query_norm", &next.query_norm},
                                    {"key_norm", &next.key_norm},
                                    {"mlp_norm", &next.mlp_norm}}) {
    DYNAMO_ASSIGN_OR_RETURN(*scale, weights.vector(fmt::format("{}.{}", index, name), *device_));
  }
  for (const auto& [name, linear] :
       {std::pair{"qkv", &next.qkv}, {"output", &next.output}, {"gate_up", &next.gate_up}, {"down", &next.down}}) {
    DYNAMO_ASSIGN_OR_RETURN(linear->weights, weights.matrix(fmt::format("{}.{}", index, name), *device_));
    DYNAMO_ASSIGN_OR_RETURN(linear->bias, weights.vector(fmt::format("{}.{}.bias", index, name), *device_));
  }
  return next;
}

absl::Status decoder::make_activations(const decoder_options& options) {
  const int samples = options.max_step_samples;
  const int rows = std::max(options.max_step_tokens, samples);
  const int qkv_heads = config_.heads + 2 * config_.kv_heads;
  DYNAMO_ASSIGN_OR_RETURN(residual_, device_->make_activations(rows, config_.hidden_size));
  DYNAMO_ASSIGN_OR_RETURN(sampled_residual_, device_->make_activations(samples, config_.hidden_size));
  DYNAMO_ASSIGN_OR_RETURN(x_, device_->make_activations(rows, config_.hidden_size));
  DYNAMO_ASSIGN_OR_RETURN(qkv_, device_->make_activations(rows, qkv_heads * config_.head_size));
  DYNAMO_ASSIGN_OR_RETURN(attended_, device_->make_activations(rows, config_.heads * config_.head_size));
  DYNAMO_ASSIGN_OR_RETURN(gated_, device_->make_activations(rows, config_.intermediate_size));
  DYNAMO_ASSIGN_OR_RETURN(logits_, device_->make_activations(samples, config_.vocab_size));
  return absl::OkStatus();
}

void decoder::forward(const step_inputs& step, kv_pool& pool) {
  device_->begin_step(step);
  device_->embed(*embeddings_, *residual_);
  if (config_.vision)
    device_->inject(0, *residual_);
  device_->normalize(row_set::all, *residual_, norm(layers_.front().attention_norm), *x_);
  const int last = config_.layers - 1;
  for (int index = 0; index < last; ++index) {
    store_kv(index, pool);
    finish_layer(index, row_set::all, pool, *residual_, norm(layers_[index + 1].attention_norm));
  }
  store_kv(last, pool);

  // Later tokens need only KV, so the rest is for sampled rows alone.
  if (step.samples.empty())
    return;
  device_->gather_sampled(*residual_, *sampled_residual_);
  finish_layer(last, row_set::sampled, pool, *sampled_residual_, norm(final_norm_));
  device_->linear(row_set::sampled, *x_, head_ ? *head_ : *embeddings_, nullptr, *logits_);
}

void decoder::project(row_set rows, const activations& in, const projection& by, activations& out) {
  device_->linear(rows, in, *by.weights, by.bias.get(), out);
}

void decoder::store_kv(int index, kv_pool& pool) {
  const auto& weights = layers_[index];
  project(row_set::all, *x_, weights.qkv, *qkv_);
  const rotary_embedding rotary{frequencies_.get(), config_.rope.amplitude, norm(weights.query_norm),
                                norm(weights.key_norm), axes_.get()};
  device_->rotate_and_store(*qkv_, rotary, pool, index);
}

void decoder::finish_layer(int index, row_set rows, const kv_pool& pool, activations& residual,
                           normalization next_norm) {
  const auto& weights = layers_[index];
  device_->attend(rows, *qkv_, pool, index, config_.windows[index], *attended_);
  project(rows, *attended_, weights.output, *x_);
  device_->add_and_normalize(rows, residual, norm(weights.mlp_norm), *x_);
  project(rows, *x_, weights.gate_up, *gated_);
  project(rows, *gated_, weights.down, *x_);
  if (config_.vision && index + 1 < config_.vision->levels())  // Never in the last layer, so the rows are all.
    device_->inject(index + 1, *x_);
  device_->add_and_normalize(rows, residual, next_norm, *x_);
}

}  // namespace dynamo
