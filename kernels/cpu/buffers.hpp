/// What the CPU back end's opaque buffers are.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels/backend.hpp"
#include "kernels/cpu/simd_kernels.hpp"
#include "kernels/host/memory.hpp"

namespace dynamo::cpu {

/// A buffer of this back end: memory, and the kernels' view of it.
template <class Interface, class View>
struct buffer final : Interface {
  buffer(host::memory_block owned, View typed) : memory{std::move(owned)}, view{typed} {}

  host::memory_block memory;
  View view;
};

struct matrix_buffer final : device_matrix {
  matrix_buffer(const packed_matrix& borrowed, int count, std::size_t bytes)
      : view{borrowed}, stack{count}, stride{bytes} {}

  packed_matrix view;  ///< The first of the stack.
  int stack;
  std::size_t stride;
};

using vector_buffer = buffer<device_vector, float_rows>;
using rows_buffer = buffer<activations, float_rows>;

inline const packed_matrix& view_of(const device_matrix& matrix) {
  return static_cast<const matrix_buffer&>(matrix).view;
}

inline packed_matrix view_of(const device_matrix& stack, int index) {
  auto view = view_of(stack);
  view.data += index * static_cast<const matrix_buffer&>(stack).stride;
  return view;
}

inline int height_of(const device_matrix& stack) {
  return static_cast<const matrix_buffer&>(stack).stack;
}

inline float_rows view_of(const activations& rows) {
  return static_cast<const rows_buffer&>(rows).view;
}

inline const float* view_of(const device_vector* vector) {
  return vector == nullptr ? nullptr : static_cast<const vector_buffer*>(vector)->view.data;
}

inline norm_weights view_of(normalization norm) {
  return {view_of(norm.scale), norm.epsilon, view_of(norm.shift)};
}

inline kv_view view_of(const kv_pool& pool, int layer) {
  const auto& paged = static_cast<const host::paged_kv&>(pool);
  return {.first_block = paged.block(layer, 0),
          .block_stride = paged.layout().layers[layer].block_stride,
          .type = paged.spec().type,
          .block_size = paged.spec().block_size,
          .shape = paged.spec().attention};
}

/// Transposes rows of a checkpoint into panels, in patches that fit the nearest cache.
template <std::size_t ElementBytes>
void pack_rows(const packed_matrix& matrix, int first_row, std::span<const std::byte> rows, std::byte* packed) {
  constexpr int patch_inputs = 256;
  const std::size_t row_bytes = matrix.inputs * ElementBytes;
  const std::size_t step_bytes = matrix.panel_width() * ElementBytes;
  const auto count = static_cast<int>(rows.size() / row_bytes);
  for (int first_input = 0; first_input < matrix.inputs; first_input += patch_inputs) {
    const int inputs = std::min(patch_inputs, matrix.inputs - first_input);
    for (int row = 0; row < count; ++row) {
      const std::byte* from = rows.data() + row * row_bytes + first_input * ElementBytes;
      std::byte* to = packed + matrix.first_element(first_row + row) * ElementBytes + first_input * step_bytes;
      for (int input = 0; input < inputs; ++input)
        std::memcpy(to + input * step_bytes, from + input * ElementBytes, ElementBytes);
    }
  }
}

/// Rounds rows of a checkpoint to int8, each with a scale of its own.
inline void quantize_rows(const packed_matrix& matrix, int first_row, dtype type, std::span<const std::byte> rows,
                          std::byte* packed) {
  const std::size_t row_bytes = matrix.inputs * size_of(type);
  const std::size_t step_bytes = matrix.panel_width() * matrix.element_bytes();
  for (int row = first_row; !rows.empty(); rows = rows.subspan(row_bytes), ++row) {
    float largest = 0;
    for (int input = 0; input < matrix.inputs; ++input)
      largest = std::max(largest, std::abs(load_element(type, rows.data(), input)));
    std::byte* to = packed + matrix.first_element(row) * matrix.element_bytes();
    const float factor = int8_factor(largest);
    for (int input = 0; input < matrix.inputs; ++input) {
      const float raised = load_element(type, rows.data(), input) * factor + 128.5F;
      to[input / 4 * step_bytes + input % 4] = static_cast<std::byte>(raised >= 1 ? static_cast<int>(raised) : 128);
    }
    const float scale = largest / 127;
    std::memcpy(to + matrix.quads() * step_bytes, &scale, sizeof scale);
  }
}

/// The weights of one output.
inline void unpack_row(const packed_matrix& matrix, int output, float* to) {
  const std::ptrdiff_t first = matrix.first_element(output);
  const std::ptrdiff_t step = matrix.panel_width();
  if (matrix.type != dtype::int8) {
    for (std::ptrdiff_t input = 0; input < matrix.inputs; ++input)
      to[input] = load_element(matrix.type, matrix.data, first + input * step);
    return;
  }
  const float scale = load_element(dtype::f32, matrix.data, first + matrix.quads() * step);
  for (std::ptrdiff_t input = 0; input < matrix.inputs; ++input)
    to[input] =
        scale * static_cast<float>(static_cast<int>(matrix.data[4 * (first + input / 4 * step) + input % 4]) - 128);
}

}  // namespace dynamo::cpu
