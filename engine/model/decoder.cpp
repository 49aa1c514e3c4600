#include "engine/model/decoder.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {

namespace {

/// DeepSeek's two inner norms do not take the configuration's.
constexpr float latent_epsilon = 1e-6F;

}  // namespace

absl::StatusOr<decoder> decoder::make(const packed_model& weights, backend& device, const step_limits& limits,
                                      rank_links links) {
  const auto& shard = weights.shard();
  DYNAMO_ASSERT((links.tensor != nullptr) == (shard.tensor > 1) && (links.data != nullptr) == (shard.data > 1));
  decoder model{weights, device, links};
  DYNAMO_RETURN_IF_ERROR(model.take_weights(weights));
  DYNAMO_RETURN_IF_ERROR(model.make_activations(limits));
  DYNAMO_RETURN_IF_ERROR(device.reserve(limits));
  return model;
}

decoder::decoder(const packed_model& weights, backend& device, rank_links links)
    : config_{weights.config()}, shard_{weights.shard()}, device_{&device}, links_{links}, image_{weights.image()} {}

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
  for (const auto& [name, linear] : {std::pair{"qkv", &next.qkv},
                                     {"output", &next.output},
                                     {"gate_up", &next.gate_up},
                                     {"down", &next.down},
                                     {"query_down", &next.query_down},
                                     {"kv_down", &next.kv_down},
                                     {"key_up", &next.key_up},
                                     {"value_up", &next.value_up},
                                     {"router", &next.router},
                                     {"experts.gate_up", &next.experts_gate_up},
                                     {"experts.down", &next.experts_down}}) {
    DYNAMO_ASSIGN_OR_RETURN(linear->weights, weights.matrix(fmt::format("{}.{}", index, name), *device_));
    DYNAMO_ASSIGN_OR_RETURN(linear->bias, weights.vector(fmt::format("{}.{}.bias", index, name), *device_));
  }
  return next;
}

absl::Status decoder::make_activations(const step_limits& limits) {
  absl::Status status;
  const int all = std::max(limits.tokens, limits.samples);
  const auto make = [&](int rows, int columns, precision kind = precision::working) -> std::unique_ptr<activations> {
    if (columns == 0)
      return nullptr;
    auto made = device_->make_activations(rows, columns, kind);
    status.Update(made.status());
    return std::move(made).value_or(nullptr);
  };
  const auto& shape = limits.attention;
  const int hidden = config_.hidden_size;
  residual_ = make(all, hidden, precision::full);
  sampled_residual_ = make(limits.samples, hidden, precision::full);
  x_ = make(all, hidden);
  logits_ = make(limits.samples, config_.vocab_size, precision::full);
  if (shard_.tensor > 1)
    own_logits_ = make(limits.samples, shard_.of(config_.vocab_size).count, precision::full);
  if (!config_.mixture || std::ranges::count(config_.mixture->layers, false) > 0)
    gated_ = make(all, shard_.of(config_.intermediate_size).count);
  if (const auto& latent = config_.latent) {
    low_queries_ = make(all, latent->query_rank);
    qkv_ = make(all, shape.heads * config_.head_size);
    latent_ = make(all, shape.head_size);
    absorbed_ = make(all, shape.heads * shape.head_size);
    mixed_latent_ = make(all, shape.heads * shape.latent_size);
    attended_ = make(all, shape.heads * latent->value_size);
  } else {
    qkv_ = make(all, (shape.heads + 2 * shape.kv_heads) * shape.head_size);
    attended_ = make(all, shape.heads * shape.head_size);
  }
  if (const auto& mixture = config_.mixture) {
    router_logits_ = make(all, mixture->choice.experts, precision::full);
    if (shard_.data > 1)
      pooled_ = make(all, hidden);
    if (mixture->shared_size > 0) {
      shared_gated_ = make(all, shard_.of(mixture->shared_size).count);
      shared_ = make(all, hidden);
    }
  }
  return status;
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
  if (step.samples.empty() && total_of(step.group_samples) == 0)
    return;
  device_->gather_sampled(*residual_, *sampled_residual_);
  finish_layer(last, row_set::sampled, pool, *sampled_residual_, norm(final_norm_));
  device_->linear(row_set::sampled, *x_, head_ ? *head_ : *embeddings_, nullptr, own_logits_ ? *own_logits_ : *logits_);
  if (own_logits_)
    device_->join_columns(*links_.tensor, *own_logits_, *logits_);
}

void decoder::project(row_set rows, const activations& in, const projection& by, activations& out) {
  device_->linear(rows, in, *by.weights, by.bias.get(), out);
}

void decoder::sum_across_group(row_set rows) {
  if (links_.tensor != nullptr)
    device_->sum_across(*links_.tensor, rows, *x_);
}

void decoder::store_kv(int index, kv_pool& pool) {
  const auto& weights = layers_[index];
  rotary_embedding rotary{.frequencies = frequencies_.get(), .amplitude = config_.rope.amplitude, .axes = axes_.get()};
  if (low_queries_) {
    project(row_set::all, *x_, weights.query_down, *low_queries_);
    device_->normalize(row_set::all, *low_queries_, {weights.query_norm.get(), latent_epsilon}, *low_queries_);
  }
  project(row_set::all, low_queries_ ? *low_queries_ : *x_, weights.qkv, *qkv_);
  if (!config_.latent) {
    rotary.query_norm = norm(weights.query_norm);
    rotary.key_norm = norm(weights.key_norm);
    return device_->rotate_and_store(*qkv_, rotary, pool, index);
  }
  rotary.key_norm = {weights.key_norm.get(), latent_epsilon};
  rotary.interleaved = config_.latent->interleaved;
  project(row_set::all, *x_, weights.kv_down, *latent_);
  device_->linear_by_head(row_set::all, *qkv_, *weights.key_up.weights, *absorbed_);
  device_->rotate_and_store_latent(*qkv_, *latent_, rotary, *absorbed_, pool, index);
}

void decoder::finish_layer(int index, row_set rows, const kv_pool& pool, activations& residual,
                           normalization next_norm) {
  const auto& weights = layers_[index];
  if (config_.latent) {
    device_->attend(rows, *absorbed_, pool, index, config_.windows[index], *mixed_latent_);
    device_->linear_by_head(rows, *mixed_latent_, *weights.value_up.weights, *attended_);
  } else {
    device_->attend(rows, *qkv_, pool, index, config_.windows[index], *attended_);
  }
  project(rows, *attended_, weights.output, *x_);
  sum_across_group(rows);
  device_->add_and_normalize(rows, residual, norm(weights.mlp_norm), *x_);
  feed_forward(weights, rows);
  sum_across_group(rows);
  if (config_.vision && index + 1 < config_.vision->levels())  // Never in the last layer, so the rows are all.
    device_->inject(index + 1, *x_);
  device_->add_and_normalize(rows, residual, next_norm, *x_);
}

void decoder::feed_forward(const layer& weights, row_set rows) {
  if (!config_.mixture || !weights.router.weights) {
    project(rows, *x_, weights.gate_up, *gated_);
    return project(rows, *gated_, weights.down, *x_);
  }
  if (shared_) {
    project(rows, *x_, weights.gate_up, *shared_gated_);
    project(rows, *shared_gated_, weights.down, *shared_);
  }
  mix_experts(weights, rows, config_.mixture->choice);
  if (shared_)
    device_->add(rows, *shared_, *x_);
}

void decoder::mix_experts(const layer& weights, row_set rows, const expert_choice& rule) {
  // Any group's token may want any rank's experts.
  if (pooled_)
    device_->pool_rows(*links_.data, rows, *x_, *pooled_);
  auto& x = pooled_ ? *pooled_ : *x_;
  const auto routed = pooled_ ? pooled(rows) : rows;
  device_->linear(routed, x, *weights.router.weights, nullptr, *router_logits_);
  device_->route(routed, *router_logits_, rule, weights.router.bias.get());
  const expert_weights experts{weights.experts_gate_up.weights.get(), weights.experts_down.weights.get(),
                               shard_.experts_of(rule.experts).first};
  device_->mix_experts(routed, x, experts, x);
  if (pooled_)
    device_->return_rows(*links_.data, rows, *pooled_, *x_);
}

}  // namespace dynamo
