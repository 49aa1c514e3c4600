#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/snapshot.hpp"
#include "engine/model/weight_list.hpp"
#include "kernels/backend.hpp"

namespace dynamo {

/// Gives each weight its place, and returns the size of the payload.
std::size_t place_weights(std::vector<weight_entry>& weights, const matrix_packer& device);

/// Names this format and the device's arrangement of matrices. Packed models fit any device that gives the same.
std::string packed_layout(const matrix_packer& device);

/// Equal for two configurations that make the same model.
std::string architecture_bytes(const model_config& config);

std::string make_manifest(const model_config& config, const model_shard& shard,
                          const std::vector<weight_entry>& weights, const matrix_packer& device);

/// A model, or a rank's shard of it, as one kind of back end wants it, in one range of memory that holds no address. It
/// needs no files, and copies share the range. docs/stored-formats.md lays it out.
class packed_model {
public:
  static constexpr std::uint32_t version = 1;

  /// The payload starts with the fingerprint, which is known only once all else has been read.
  static constexpr std::size_t fingerprint_bytes = 32;

  /// Fails unless the manifest describes the payload, as `device` would have packed it.
  static absl::StatusOr<packed_model> open(snapshot image, const matrix_packer& device);

  const snapshot& image() const { return image_; }

  /// Has no end-of-sequence tokens, and ties the embeddings only if the checkpoint does too.
  const model_config& config() const { return config_; }

  const model_shard& shard() const { return shard_; }

  /// Covers the weights and whatever else changes the logits. Sharding does not change it, nor a back end unless it
  /// quantizes.
  std::string fingerprint() const;

  /// What the vision tower's weights take of the payload.
  std::size_t vision_bytes() const;

  /// Of a weight that this model has.
  dtype type_of(std::string_view name) const;

  /// Null for a weight that this model does not have. A matrix must not outlive the last copy of this.
  absl::StatusOr<std::unique_ptr<device_matrix>> matrix(std::string_view name, backend& device) const;
  absl::StatusOr<std::unique_ptr<device_vector>> vector(std::string_view name, backend& device) const;

private:
  const weight_entry* find(std::string_view name) const;

  snapshot image_;
  model_config config_;
  model_shard shard_;
  std::vector<weight_entry> weights_;  // By name.
};

}  // namespace dynamo
