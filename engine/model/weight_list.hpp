#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "engine/model/shard.hpp"
#include "kernels/matrix_packer.hpp"

namespace dynamo {

/// A rectangle of one tensor of a checkpoint.
struct weight_part {
  std::string tensor;
  int rows = 0;     ///< Of the whole tensor.
  int columns = 0;  ///< 0 for a vector.
  index_range kept_rows{0, rows};
  index_range kept_columns{0, columns};
};

/// One of a rank's weights: one or more parts, one below the other. Each matrix of a stack has as many.
struct weight_entry {
  std::string name;
  std::vector<weight_part> parts;
  bool gated = false;
  nonlinearity finish = nonlinearity::none;
  int stack = 1;
  bool transposed = false;            ///< Each matrix is one part, turned over.
  std::vector<std::uint64_t> kernel;  ///< For a convolution: the shape that a row has in the checkpoint.
  dtype type = dtype::f32;
  std::size_t offset = 0;  ///< With the next, its place in the payload.
  std::size_t bytes = 0;

  /// A vector is packed as floats.
  bool is_vector() const { return parts.front().columns == 0; }
  std::size_t parts_of_matrix() const { return parts.size() / stack; }
  matrix_spec spec() const;

  /// Whether it is a product's matrix whose parts are made of whole squares of scales, as far as the edges.
  bool can_stay_f8() const;
};

/// In the order of the payload, with no types or places yet.
std::vector<weight_entry> list_weights(const model_config& config, const model_shard& shard);

}  // namespace dynamo
