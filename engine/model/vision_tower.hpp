#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/model/packed_model.hpp"
#include "engine/model/patch_batch.hpp"

namespace dynamo {

/// The vision transformer that Idefics3 and Qwen3-VL share, and their connectors, on any back end.
class vision_tower {
public:
  /// Reserves `device`, which must outlive the tower, for batches of up to `max_patches`.
  static absl::StatusOr<vision_tower> make(const packed_model& weights, backend& device, int max_patches);

  /// Blocks, and returns `embedding_width` floats for each token of the batch. An error means that the device is lost.
  absl::StatusOr<std::vector<float>> encode(const patch_batch& batch);

private:
  struct projection {
    std::unique_ptr<device_matrix> weights;
    std::unique_ptr<device_vector> bias;
  };

  struct layer_norm {
    std::unique_ptr<device_vector> scale;
    std::unique_ptr<device_vector> shift;
  };

  struct layer {
    layer_norm attention_norm;
    projection qkv;
    projection output;
    layer_norm mlp_norm;
    projection up;
    projection down;
  };

  /// Makes one level of the embeddings. Only `down` is always there.
  struct merger {
    layer_norm norm;
    projection up;
    projection down;
  };

  vision_tower(const packed_model& weights, backend& device);

  absl::Status take(const packed_model& weights, const std::string& name, projection& into) const;
  absl::Status take(const packed_model& weights, const std::string& name, layer_norm& into) const;
  absl::Status take_weights(const packed_model& weights);
  absl::Status make_rotary();
  absl::Status make_workspace(int max_patches);

  normalization norm(const layer_norm& by) const { return {by.scale.get(), config_.norm_epsilon, by.shift.get()}; }
  void project(row_set rows, const activations& in, const projection& by, activations& out);
  void run_layer(const layer& weights, const layer_norm& next_norm);
  void merge(const activations& in, const merger& by, std::span<float> out);

  vision_config config_;
  int text_size_;
  int max_patches_ = 0;
  backend* device_;
  snapshot image_;  // The matrices may lie in it.

  projection patch_embedding_;
  std::unique_ptr<device_matrix> positions_;
  std::unique_ptr<device_vector> frequencies_;  ///< With the next, null if there is no rotary embedding.
  std::unique_ptr<device_vector> axes_;
  std::vector<layer> layers_;
  layer_norm final_norm_;
  std::vector<merger> mergers_;

  std::unique_ptr<activations> pixels_;        // [patches][patch values]
  std::unique_ptr<activations> residual_;      // [patches][hidden]
  std::unique_ptr<activations> x_;             // [patches][hidden]: a branch's input, and then its output
  std::unique_ptr<activations> qkv_;           // [patches][3 * hidden]
  std::unique_ptr<activations> attended_;      // [patches][hidden]
  std::unique_ptr<activations> inner_;         // [patches][intermediate]
  std::unique_ptr<activations> merged_;        // [tokens][merged]
  std::unique_ptr<activations> merged_inner_;  // [tokens][merged]
  std::unique_ptr<activations> level_;         // [tokens][the decoder's hidden]
};

}  // namespace dynamo
