#include "engine/model/text_encoder.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "engine/gpu/checked_gpu.hpp"
#include "engine/model/text_encoder_weights.hpp"
#include "kernels/cpu/backend.hpp"

namespace dynamo {
namespace {

/// As in a vision tower, enough rows for the products' speed and few enough for the cache.
constexpr int text_pass_tokens = 1024;
constexpr int gpu_text_pass_tokens = 16384;

double pooling_weight(pooling_mode mode, int token, int tokens) {
  switch (mode) {
    case pooling_mode::first:
      return token == 0 ? 1 : 0;
    case pooling_mode::last:
      return token == tokens - 1 ? 1 : 0;
    case pooling_mode::sum_over_root:
      return 1 / std::sqrt(tokens);
    case pooling_mode::weighted_mean:
      return (token + 1) / (tokens * (tokens + 1.0) / 2);
    default:
      return 1.0 / tokens;
  }
}

/// Makes one embedding of the rows of an input's tokens.
void append_pooled(const text_encoder_config& config, std::span<const float> rows, std::vector<float>& out) {
  const std::size_t columns = config.hidden_size;
  const auto tokens = static_cast<int>(rows.size() / columns);
  std::vector<double> pooled(config.width());
  for (double* to = pooled.data(); const auto mode : config.pooling) {
    for (int token = 0; token < tokens; ++token) {
      const float* row = &rows[token * columns];
      const double weight = pooling_weight(mode, token, tokens);
      for (std::size_t column = 0; column < columns; ++column) {
        if (mode != pooling_mode::max)
          to[column] += weight * row[column];
        else if (token == 0 || row[column] > to[column])
          to[column] = row[column];
      }
    }
    to += columns;
  }
  const double length = std::sqrt(std::inner_product(pooled.begin(), pooled.end(), pooled.begin(), 0.0));
  const double scale = config.normalizes ? 1 / std::max(length, 1e-12) : 1;
  for (const double value : pooled)
    out.push_back(static_cast<float>(value * scale));
}

/// To the back end, each input is a grid of patches.
class bert_text_encoder final : public text_encoder {
public:
  bert_text_encoder(text_encoder_config config, std::unique_ptr<backend> device, text_encoder_weights weights)
      : config_{std::move(config)}, device_{std::move(device)}, weights_{std::move(weights)} {}

  absl::Status reserve(int pass_tokens) {
    const int rows = std::max(pass_tokens, config_.max_tokens);
    const int hidden = config_.hidden_size;
    no_places_.resize(rows);
    DYNAMO_ASSIGN_OR_RETURN(residual_, device_->make_activations(rows, hidden, precision::full));
    DYNAMO_ASSIGN_OR_RETURN(x_, device_->make_activations(rows, hidden));
    DYNAMO_ASSIGN_OR_RETURN(qkv_, device_->make_activations(rows, 3 * hidden));
    DYNAMO_ASSIGN_OR_RETURN(attended_, device_->make_activations(rows, hidden));
    DYNAMO_ASSIGN_OR_RETURN(inner_, device_->make_activations(rows, config_.intermediate_size));
    return device_->reserve_patches(
        {rows, std::max(hidden, config_.intermediate_size), config_.heads, config_.head_size()});
  }

  int width() const override { return config_.width(); }
  int max_tokens() const override { return config_.max_tokens; }
  int vocab_size() const override { return config_.vocab_size; }
  std::string device() const override { return device_->description(); }

  absl::StatusOr<std::vector<float>> embed(std::span<const std::vector<token_id>> inputs) override {
    for (std::size_t index = 0; index < inputs.size(); ++index)
      DYNAMO_RETURN_IF_ERROR(check_input(index, inputs[index]));
    std::vector<float> embeddings;
    embeddings.reserve(inputs.size() * width());
    while (!inputs.empty()) {
      lengths_.clear();
      blends_.clear();
      for (; !inputs.empty() && blends_.size() + inputs.front().size() <= no_places_.size(); inputs = inputs.subspan(1))
        add_input(inputs.front());
      DYNAMO_RETURN_IF_ERROR(run_pass());
      for (std::span<const float> rest = rows_; const std::size_t tokens : lengths_) {
        append_pooled(config_, rest.first(tokens * config_.hidden_size), embeddings);
        rest = rest.subspan(tokens * config_.hidden_size);
      }
    }
    return embeddings;
  }

private:
  absl::Status check_input(std::size_t index, std::span<const token_id> tokens) const {
    if (tokens.empty() || std::ssize(tokens) > config_.max_tokens)
      return invalid("input {} has {} tokens, but the model takes from 1 to {}", index, tokens.size(),
                     config_.max_tokens);
    for (const auto token : tokens)
      if (token < 0 || token >= config_.vocab_size)
        return invalid("input {} has the token {}, which is not in the vocabulary", index, token);
    return absl::OkStatus();
  }

  void add_input(std::span<const token_id> tokens) {
    lengths_.push_back(static_cast<std::int32_t>(tokens.size()));
    const bool has_types = config_.token_types > 0;
    const int first_type = has_types ? config_.vocab_size + config_.positions : 0;
    for (int counted = config_.padding; const auto token : tokens) {
      const int position = token == config_.padding ? config_.padding : ++counted;
      blends_.push_back({{token, first_type, config_.vocab_size + position, 0}, {1, has_types ? 1.0F : 0.0F, 1, 0}});
    }
  }

  absl::Status run_pass() {
    const auto places = std::span{no_places_}.first(blends_.size());
    const patch_inputs step{.grids = lengths_, .heights = places, .widths = places, .blends = blends_};
    rows_.resize(blends_.size() * config_.hidden_size);
    device_->begin_patches(step);
    device_->embed_blends(*weights_.embeddings, *residual_);
    device_->normalize(row_set::all, *residual_, norm(weights_.embedding_norm), *x_);
    device_->normalize(row_set::all, *residual_, norm(weights_.embedding_norm), *residual_);
    for (const auto& layer : weights_.layers) {
      project(*x_, layer.qkv, *qkv_);
      device_->attend_in_grids(*qkv_, *attended_);
      project(*attended_, layer.output, *x_);
      end_branch(layer.attention_norm);
      project(*x_, layer.up, *inner_);
      project(*inner_, layer.down, *x_);
      end_branch(layer.mlp_norm);
    }
    device_->read(*residual_, rows_);
    return finish_operations(*device_);
  }

  normalization norm(const text_encoder_weights::layer_norm& by) const {
    return {by.scale.get(), config_.norm_epsilon, by.shift.get()};
  }

  void project(const activations& in, const text_encoder_weights::projection& by, activations& out) {
    device_->linear(row_set::all, in, *by.weights, by.bias.get(), out);
  }

  /// The residual is normalized too. Copying `x_` instead would round it to the working precision.
  void end_branch(const text_encoder_weights::layer_norm& by) {
    device_->add_and_normalize(row_set::all, *residual_, norm(by), *x_);
    device_->normalize(row_set::all, *residual_, norm(by), *residual_);
  }

  text_encoder_config config_;
  std::unique_ptr<backend> device_;
  text_encoder_weights weights_;

  std::unique_ptr<activations> residual_;  // [tokens][hidden]
  std::unique_ptr<activations> x_;         // [tokens][hidden]: a branch's input, and then its output
  std::unique_ptr<activations> qkv_;       // [tokens][3 * hidden]
  std::unique_ptr<activations> attended_;  // [tokens][hidden]
  std::unique_ptr<activations> inner_;     // [tokens][intermediate]

  std::vector<std::int32_t> no_places_;  // A zero for each row that a pass can have, since nothing is rotated.
  std::vector<std::int32_t> lengths_;
  std::vector<row_blend> blends_;
  std::vector<float> rows_;  // [tokens][hidden]: what the pass made
};

}  // namespace

absl::StatusOr<std::unique_ptr<text_encoder>> text_encoder::load(const std::filesystem::path& folder,
                                                                 const cpu_share& cpu, std::optional<int> gpu) {
  DYNAMO_ASSIGN_OR_RETURN(auto config, load_text_encoder_config(folder));
  std::unique_ptr<backend> device;
  if (gpu) {
    const vision_config alike{.hidden_size = config.hidden_size, .heads = config.heads};
    DYNAMO_ASSIGN_OR_RETURN(device, open_checked_gpu(*gpu, tower_checks(alike)));
  } else {
    DYNAMO_ASSIGN_OR_RETURN(device,
                            make_cpu_backend({.threads = cpu.threads, .cores = cpu.cores, .may_spin = cpu.may_spin}));
  }
  DYNAMO_ASSIGN_OR_RETURN(auto weights, text_encoder_weights::load(folder, config, *device));
  auto encoder = std::make_unique<bert_text_encoder>(std::move(config), std::move(device), std::move(weights));
  DYNAMO_RETURN_IF_ERROR(
      encoder->reserve(gpu ? gpu_text_pass_tokens : text_pass_tokens * std::clamp(cpu.threads / 8, 1, 8)));
  return encoder;
}

}  // namespace dynamo
