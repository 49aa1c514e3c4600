#include "engine/model/tensor_rows.hpp"

#include <array>
#include <cstring>

namespace dynamo {
namespace {

const std::array<float, 256>& f8_values() {
  static const auto values = [] {
    std::array<float, 256> all{};
    for (std::size_t bits = 0; bits < all.size(); ++bits)
      all[bits] = f8_to_float(static_cast<std::uint8_t>(bits));
    return all;
  }();
  return values;
}

}  // namespace

absl::Status tensor_rows::read(const stored_matrix& matrix, index_range rows) {
  matrix_ = matrix;
  rows_ = rows;
  const std::size_t value_bytes = rows.count * matrix.row_bytes();
  const std::size_t scale_row_bytes =
      matrix.scales == nullptr ? 0 : matrix.scales->bytes / matrix.scales->shape.front();
  const int first_square = rows.first / scale_block;
  bytes_.resize(value_bytes + (divide_up(rows.end(), scale_block) - first_square) * scale_row_bytes);
  if (matrix.scales != nullptr)
    DYNAMO_RETURN_IF_ERROR(matrix.scales->read(first_square * scale_row_bytes, std::span{bytes_}.subspan(value_bytes)));
  return matrix.values->read(rows.first * matrix.row_bytes(), std::span{bytes_}.first(value_bytes));
}

float tensor_rows::scale_at(int row, int column) const {
  const auto square =
      (row / scale_block - rows_.first / scale_block) * matrix_.scales->shape.back() + column / scale_block;
  return load_element(matrix_.scales->type.value_or(dtype::f32), row_at(rows_.end()), square);
}

std::span<const std::byte> tensor_rows::cut(index_range rows, index_range columns, const weight_entry& entry) {
  const std::size_t width = size_of(entry.type);
  const std::size_t row_bytes = columns.count * width;
  const bool is_as_stored = entry.type == matrix_.type && !entry.transposed;
  if (is_as_stored && columns.count == matrix_.columns)
    return {row_at(rows.first), rows.count * row_bytes};
  cut_.resize(rows.count * row_bytes);
  const std::size_t row_step = entry.transposed ? width : row_bytes;
  const std::size_t column_step = entry.transposed ? rows.count * width : width;
  const auto& widened = f8_values();
  for (int row = rows.first; row < rows.end(); ++row) {
    const std::byte* from = row_at(row);
    std::byte* to = &cut_[(row - rows.first) * row_step];
    if (is_as_stored) {
      std::memcpy(to, from + columns.first * width, row_bytes);
      continue;
    }
    float scale = 1;
    for (int column = columns.first; column < columns.end(); ++column, to += column_step) {
      if (entry.type == matrix_.type) {
        std::memcpy(to, from + column * width, width);
        continue;
      }
      if (column == columns.first || column % scale_block == 0)
        scale = scale_at(row, column);
      const auto wide = float_to_bf16(widened[static_cast<std::size_t>(from[column])] * scale);
      std::memcpy(to, &wide, sizeof wide);
    }
  }
  return cut_;
}

void tensor_rows::pack(const part_place& place, const matrix_packer& device, std::span<std::byte> payload) {
  const auto& entry = *place.entry;
  const auto& kept = place.part->kept_rows;
  const auto rows = rows_.within(kept);
  const auto columns = place.part->kept_columns;
  if (rows.count == 0)
    return;
  const auto spec = entry.spec();
  const std::size_t matrix_bytes = entry.bytes / entry.stack;
  const auto packed = payload.subspan(entry.offset + place.matrix * matrix_bytes, matrix_bytes);
  const int shift = place.first_row - kept.first;
  device.pack(spec, rows.first + shift, cut(rows, columns, entry), packed);
  if (entry.type != dtype::f8)
    return;
  const int squares = divide_up(columns.count, scale_block);
  std::byte* scales = packed.last(spec.scale_bytes()).data();
  for (int row = round_up(rows.first, scale_block); row < rows.end(); row += scale_block) {
    for (int square = 0; square < squares; ++square) {
      const float scale = scale_at(row, columns.first + square * scale_block);
      std::memcpy(scales + ((row + shift) / scale_block * squares + square) * sizeof scale, &scale, sizeof scale);
    }
  }
}

}  // namespace dynamo
