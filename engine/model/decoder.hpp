#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/model/config.hpp"
#include "kernels/backend.hpp"

namespace dynamo {

class weight_loader;

struct decoder_options {
  int max_step_tokens = 0;
  int max_step_samples = 0;
  int loading_threads = 1;
};

/// The transformer that Llama, SmolLM2, Mistral, Qwen2 and Qwen3 share, on any back end.
class decoder {
public:
  /// `device` must outlive the decoder.
  static absl::StatusOr<decoder> load(const std::filesystem::path& folder, const model_config& config, backend& device,
                                      const decoder_options& options);

  /// Covers the weights and whatever else changes the logits.
  const std::string& fingerprint() const { return fingerprint_; }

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

  decoder(model_config config, backend& device);

  void request_weights(weight_loader& loader);
  layer request_layer(weight_loader& loader, int index) const;
  absl::Status make_activations(const decoder_options& options);

  rms_norm norm(const std::unique_ptr<device_vector>& scale) const { return {scale.get(), config_.norm_epsilon}; }
  void project(row_set rows, const activations& in, const projection& by, activations& out);
  void store_kv(int index, kv_pool& pool);
  void finish_layer(int index, row_set rows, const kv_pool& pool, activations& residual, rms_norm next_norm);

  model_config config_;
  backend* device_;
  std::string fingerprint_;

  std::unique_ptr<device_matrix> embeddings_;
  std::unique_ptr<device_vector> frequencies_;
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
