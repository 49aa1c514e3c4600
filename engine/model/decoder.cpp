#include "engine/model/decoder.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/model/weight_loader.hpp"

namespace dynamo {

absl::StatusOr<decoder> decoder::load(const std::filesystem::path& folder, const model_config& config, backend& device,
                                      const decoder_options& options) {
  DYNAMO_ASSIGN_OR_RETURN(auto tensors, open_checkpoint(folder));
  weight_loader loader{folder, std::move(tensors), device};
  decoder model{config, device};
  model.request_weights(loader);
  DYNAMO_ASSIGN_OR_RETURN(model.fingerprint_, loader.finish(options.loading_threads));
  DYNAMO_RETURN_IF_ERROR(model.make_activations(options));
  return model;
}

decoder::decoder(model_config config, backend& device) : config_{std::move(config)}, device_{&device} {}

void decoder::request_weights(weight_loader& loader) {
  const std::string embeddings = "model.embed_tokens.weight";
  const std::string head = "lm_head.weight";
  const auto table = [&](const std::string& name) {
    return loader.matrix({{name, config_.vocab_size}}, config_.hidden_size);
  };
  // Tied weights may be saved under either name or both. If the two differ, transformers unties them.
  const bool tied = config_.tied_embeddings &&
                    (!loader.has(head) || !loader.has(embeddings) || loader.skip_if_copy(head, embeddings));
  embeddings_ = table(tied && !loader.has(embeddings) && loader.has(head) ? head : embeddings);
  for (int index = 0; index < config_.layers; ++index)
    layers_.push_back(request_layer(loader, index));
  final_norm_ = loader.vector({{"model.norm.weight", config_.hidden_size}});
  if (!tied)
    head_ = table(head);

  loader.skip_suffix("rotary_emb.inv_freq");
  frequencies_ = loader.constants(config_.rope.frequencies);
  const std::array scalars{config_.norm_epsilon, config_.rope.amplitude};
  loader.mix_in(std::as_bytes(std::span{scalars}));
  loader.mix_in(std::as_bytes(std::span{config_.windows}));
}

decoder::layer decoder::request_layer(weight_loader& loader, int index) const {
  const int hidden = config_.hidden_size;
  const int inner = config_.intermediate_size;
  const int queries = config_.heads * config_.head_size;
  const int keys = config_.kv_heads * config_.head_size;
  const auto weight = [&](std::string_view module, int rows) {
    return weight_loader::part{fmt::format("model.layers.{}.{}.weight", index, module), rows};
  };
  const auto bias = [&](std::string_view module, int rows) {
    return weight_loader::part{fmt::format("model.layers.{}.{}.bias", index, module), rows};
  };

  layer next;
  next.attention_norm = loader.vector({weight("input_layernorm", hidden)});
  next.qkv.weights = loader.matrix(
      {weight("self_attn.q_proj", queries), weight("self_attn.k_proj", keys), weight("self_attn.v_proj", keys)},
      hidden);
  next.output.weights = loader.matrix({weight("self_attn.o_proj", hidden)}, queries);
  next.mlp_norm = loader.vector({weight("post_attention_layernorm", hidden)});
  next.gate_up.weights =
      loader.matrix({weight("mlp.gate_proj", inner), weight("mlp.up_proj", inner)}, hidden, /*gated=*/true);
  next.down.weights = loader.matrix({weight("mlp.down_proj", hidden)}, inner);
  if (config_.qk_norm) {
    next.query_norm = loader.vector({weight("self_attn.q_norm", config_.head_size)});
    next.key_norm = loader.vector({weight("self_attn.k_norm", config_.head_size)});
  }
  if (config_.qkv_bias)
    next.qkv.bias = loader.vector(
        {bias("self_attn.q_proj", queries), bias("self_attn.k_proj", keys), bias("self_attn.v_proj", keys)});
  if (config_.output_bias)
    next.output.bias = loader.vector({bias("self_attn.o_proj", hidden)});
  if (config_.mlp_bias) {
    next.gate_up.bias = loader.vector({bias("mlp.gate_proj", inner), bias("mlp.up_proj", inner)});
    next.down.bias = loader.vector({bias("mlp.down_proj", hidden)});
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
                                norm(weights.key_norm)};
  device_->rotate_and_store(*qkv_, rotary, pool, index);
}

void decoder::finish_layer(int index, row_set rows, const kv_pool& pool, activations& residual, rms_norm next_norm) {
  const auto& weights = layers_[index];
  device_->attend(rows, *qkv_, pool, index, config_.windows[index], *attended_);
  project(rows, *attended_, weights.output, *x_);
  device_->add_and_normalize(rows, residual, norm(weights.mlp_norm), *x_);
  project(rows, *x_, weights.gate_up, *gated_);
  project(rows, *gated_, weights.down, *x_);
  device_->add_and_normalize(rows, residual, next_norm, *x_);
}

}  // namespace dynamo
