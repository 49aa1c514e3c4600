#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/snapshot.hpp"
#include "engine/model/config.hpp"
#include "kernels/backend.hpp"

namespace dynamo {

/// One of a model's weights, which is one or more tensors of a checkpoint, one below the other.
struct weight_entry {
  struct part {
    std::string tensor;
    int rows = 0;
  };

  std::string name;
  std::vector<part> parts;
  int columns = 0;  ///< 0 for a vector, which is packed as floats.
  bool gated = false;
  nonlinearity finish = nonlinearity::none;
  std::vector<std::uint64_t> kernel;  ///< For a convolution: the shape that a row has in the checkpoint.
  dtype type = dtype::f32;
  std::size_t offset = 0;  ///< With the next, its place in the payload.
  std::size_t bytes = 0;

  matrix_spec spec() const;
};

/// In the order of the payload, with no types or places yet.
std::vector<weight_entry> list_weights(const model_config& config);

/// Gives each weight its place, and returns the size of the payload.
std::size_t place_weights(std::vector<weight_entry>& weights, const backend& device);

/// Names this format and the device's arrangement of matrices. Packed models fit any device that gives the same.
std::string packed_layout(const backend& device);

/// Equal for two configurations that make the same model.
std::string architecture_bytes(const model_config& config);

std::string make_manifest(const model_config& config, const std::vector<weight_entry>& weights, const backend& device);

/// A model as one kind of back end wants it, in one range of memory that holds no address. It needs no files, and
/// copies share the range. docs/stored-formats.md lays it out.
class packed_model {
public:
  static constexpr std::uint32_t version = 1;

  /// The payload starts with the fingerprint, which is known only once all else has been read.
  static constexpr std::size_t fingerprint_bytes = 32;

  /// Fails unless the manifest describes the payload, as `device` would have packed it.
  static absl::StatusOr<packed_model> open(snapshot image, const backend& device);

  const snapshot& image() const { return image_; }

  /// Has no end-of-sequence tokens, and ties the embeddings only if the checkpoint does too.
  const model_config& config() const { return config_; }

  /// Covers the weights and whatever else changes the logits. Sharding and the back end do not change it.
  std::string fingerprint() const;

  /// Of a weight that this model has.
  dtype type_of(std::string_view name) const;

  /// Null for a weight that this model does not have. A matrix must not outlive the last copy of this.
  absl::StatusOr<std::unique_ptr<device_matrix>> matrix(std::string_view name, backend& device) const;
  absl::StatusOr<std::unique_ptr<device_vector>> vector(std::string_view name, backend& device) const;

private:
  const weight_entry* find(std::string_view name) const;

  snapshot image_;
  model_config config_;
  std::vector<weight_entry> weights_;  // By name.
};

}  // namespace dynamo
