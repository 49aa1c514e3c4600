#pragma once

#include <memory>
#include <vector>

#include "engine/model/packed_model.hpp"
#include "kernels/backend.hpp"

namespace dynamo {

struct decoder_options {
  int max_step_tokens = 0;
  int max_step_samples = 0;
};

/// The transformer that Llama, SmolLM2, Mistral, Qwen2, Qwen3 and the vision models built on them share, on any
/// back end.
class decoder {
public:
  /// `device` must outlive the decoder.
  static absl::StatusOr<decoder> make(const packed_model& weights, backend& device, const decoder_options& options);

  /// Queues a step, which writes its tokens' KV to `pool` and leaves a row of `logits()` for each of its samples.
  void forward(const step_inputs& step, kv_pool& pool);

  const activations& logits() const { return *logits_; }

private:
  struct projection {
    std::unique_ptr<device_matrix> weights;
    std::unique_ptr<device_vector> bias;
  };

  struct layer {
    std::unique_ptr<device_vector> attention_norm;
    projection qkv;
    std::unique_ptr<device_vector> query_norm;
    std::unique_ptr<device_vector> key_norm;
    projection output;
    std::unique_ptr<device_vector> mlp_norm;
    projection gate_up;
    projection down;
  };

  decoder(const packed_model& weights, backend& device);

  absl::Status take_weights(const packed_model& weights);
  absl::StatusOr<layer> take_layer(const packed_model& weights, int index) const;
  absl::Status make_activations(const decoder_options& options);

  normalization norm(const std::unique_ptr<device_vector>& scale) const { return {scale.get(), config_.norm_epsilon}; }
  void project(row_set rows, const activations& in, const projection& by, activations& out);
  void store_kv(int index, kv_pool& pool);
  void finish_layer(int index, row_set rows, const kv_pool& pool, activations& residual, normalization next_norm);

  model_config config_;
  backend* device_;
  snapshot image_;  // The matrices may lie in it.

  std::unique_ptr<device_matrix> embeddings_;
  std::unique_ptr<device_vector> frequencies_;
  std::unique_ptr<device_vector> axes_;
  std::vector<layer> layers_;
  std::unique_ptr<device_vector> final_norm_;
  std::unique_ptr<device_matrix> head_;  ///< Null if the embeddings serve as the head.

  std::unique_ptr<activations> residual_;          // [tokens][hidden]
  std::unique_ptr<activations> sampled_residual_;  // [samples][hidden]
  std::unique_ptr<activations> x_;                 // [tokens][hidden]: a branch's input, and then its output
  std::unique_ptr<activations> qkv_;               // [tokens][(heads + 2 * kv_heads) * head_size]
  std::unique_ptr<activations> attended_;          // [tokens][heads * head_size]
  std::unique_ptr<activations> gated_;             // [tokens][intermediate]
  std::unique_ptr<activations> logits_;            // [samples][vocab]
};

}  // namespace dynamo
