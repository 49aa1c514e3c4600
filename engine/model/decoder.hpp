#pragma once

#include <memory>
#include <vector>

#include "engine/model/packed_model.hpp"
#include "kernels/backend.hpp"

namespace dynamo {

/// A rank's ways to the others. One is null if it would have no other member.
struct rank_links {
  communicator* tensor = nullptr;  ///< To the members of its group.
  communicator* data = nullptr;    ///< To the same member of every group.
};

/// The transformer that all our families of language models share, or one rank's shard of it, on any back end.
class decoder {
public:
  /// `device` and the links must outlive the decoder. It reserves the device's workspace.
  static absl::StatusOr<decoder> make(const packed_model& weights, backend& device, const step_limits& limits,
                                      rank_links links = {});

  /// Queues a step, which writes its tokens' KV to `pool` and leaves a row of `logits()` for each of its samples.
  /// Every rank must do so, with the step of its group, even if that is empty.
  void forward(const step_inputs& step, kv_pool& pool);

  const activations& logits() const { return *logits_; }

private:
  struct projection {
    std::unique_ptr<device_matrix> weights;
    std::unique_ptr<device_vector> bias;
  };

  /// What a layer does not have is null.
  struct layer {
    std::unique_ptr<device_vector> attention_norm;
    projection query_down;
    projection qkv;  ///< With latent attention, the queries alone.
    projection kv_down;
    std::unique_ptr<device_vector> query_norm;
    std::unique_ptr<device_vector> key_norm;
    projection key_up;
    projection value_up;
    projection output;
    std::unique_ptr<device_vector> mlp_norm;
    projection gate_up;  ///< Beside experts, these two are the shared ones.
    projection down;
    projection router;  ///< Its bias only ranks the experts.
    projection experts_gate_up;
    projection experts_down;
  };

  decoder(const packed_model& weights, backend& device, rank_links links);

  absl::Status take_weights(const packed_model& weights);
  absl::StatusOr<layer> take_layer(const packed_model& weights, int index) const;
  absl::Status make_activations(const step_limits& limits);

  normalization norm(const std::unique_ptr<device_vector>& scale) const { return {scale.get(), config_.norm_epsilon}; }
  void project(row_set rows, const activations& in, const projection& by, activations& out);
  void sum_across_group(row_set rows);
  void store_kv(int index, kv_pool& pool);
  void finish_layer(int index, row_set rows, const kv_pool& pool, activations& residual, normalization next_norm);
  void feed_forward(const layer& weights, row_set rows);
  void mix_experts(const layer& weights, row_set rows, const expert_choice& rule);

  model_config config_;
  model_shard shard_;
  backend* device_;
  rank_links links_;
  snapshot image_;  // The matrices may lie in it.

  std::unique_ptr<device_matrix> embeddings_;
  std::unique_ptr<device_vector> frequencies_;
  std::unique_ptr<device_vector> axes_;
  std::vector<layer> layers_;
  std::unique_ptr<device_vector> final_norm_;
  std::unique_ptr<device_matrix> head_;  ///< Null if the embeddings serve as the head.

  std::unique_ptr<activations> residual_;
  std::unique_ptr<activations> sampled_residual_;
  std::unique_ptr<activations> x_;  // A branch's input, and then its output.
  std::unique_ptr<activations> qkv_;
  std::unique_ptr<activations> attended_;
  std::unique_ptr<activations> gated_;
  std::unique_ptr<activations> logits_;
  std::unique_ptr<activations> own_logits_;  // This member's share of the vocabulary.

  // Latent attention.
  std::unique_ptr<activations> low_queries_;
  std::unique_ptr<activations> latent_;
  std::unique_ptr<activations> absorbed_;      // Queries, in the space of the latent vectors.
  std::unique_ptr<activations> mixed_latent_;  // What each head has attended to.

  // Experts.
  std::unique_ptr<activations> router_logits_;
  std::unique_ptr<activations> pooled_;  // The rows of all groups.
  std::unique_ptr<activations> shared_gated_;
  std::unique_ptr<activations> shared_;
};

}  // namespace dynamo
