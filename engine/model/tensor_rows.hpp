#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "engine/model/safetensors.hpp"
#include "engine/model/weight_list.hpp"

namespace dynamo {

/// A matrix of a checkpoint, with its scales if it is in f8.
struct stored_matrix {
  const stored_tensor* values = nullptr;
  const stored_tensor* scales = nullptr;
  dtype type = dtype::f32;
  int columns = 0;

  std::size_t row_bytes() const { return columns * size_of(type); }
};

/// Where a part of a matrix goes.
struct part_place {
  const weight_entry* entry = nullptr;
  const weight_part* part = nullptr;
  int matrix = 0;  ///< In the stack.
  int first_row = 0;
};

/// Some rows of a stored matrix on their way into a packed model. It keeps its memory from one use to the next.
class tensor_rows {
public:
  absl::Status read(const stored_matrix& matrix, index_range rows);

  /// The rows, and then their scales.
  std::span<const std::byte> bytes() const { return bytes_; }

  /// Packs those that belong to the part. A part that is to be turned over must be here whole.
  void pack(const part_place& place, const matrix_packer& device, std::span<std::byte> payload);

private:
  const std::byte* row_at(int row) const { return &bytes_[(row - rows_.first) * matrix_.row_bytes()]; }
  float scale_at(int row, int column) const;

  /// The rectangle in the entry's dtype and orientation, without gaps.
  std::span<const std::byte> cut(index_range rows, index_range columns, const weight_entry& entry);

  stored_matrix matrix_;
  index_range rows_;
  std::vector<std::byte> bytes_;
  std::vector<std::byte> cut_;
};

}  // namespace dynamo
