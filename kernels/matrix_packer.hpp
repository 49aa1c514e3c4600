#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "base/index_range.hpp"
#include "kernels/dtype.hpp"
#include "kernels/nonlinearity.hpp"

namespace dynamo {

/// Weights in f8 have one scale for each square of this many rows and columns.
inline constexpr int scale_block = 128;

/// Shaped as checkpoints store it: a row for each output.
struct matrix_spec {
  dtype type = dtype::f32;
  int rows = 0;
  int columns = 0;
  bool gated = false;  ///< The first half of the rows are gates for the second half; see `backend::linear`.
  nonlinearity finish = nonlinearity::none;  ///< Not for a gated matrix.
  int stack = 1;                             ///< Matrices of this shape, one for each expert or head.
  bool may_quantize = false;                 ///< A packer that `quantizes` keeps it in 8 bits.

  /// A packed matrix ends with its scales: floats, a row of squares at a time. A gated one's halves are whole squares.
  std::size_t scale_bytes() const {
    return type == dtype::f8 ? sizeof(float) * divide_up(rows, scale_block) * divide_up(columns, scale_block) : 0;
  }
};

/// Arranges weights as one kind of back end wants them. That is done in host memory, so that the result can be saved,
/// shared and sent. Any thread may call it. A stack is its packed matrices, end to end.
class matrix_packer {
public:
  matrix_packer() = default;
  matrix_packer(const matrix_packer&) = delete;
  matrix_packer& operator=(const matrix_packer&) = delete;
  virtual ~matrix_packer() = default;

  /// Names the arrangement. Back ends that give the same name take each other's matrices.
  virtual std::string matrix_layout() const = 0;

  /// Whether a matrix may be in f8.
  virtual bool keeps_f8() const = 0;

  /// Whether it rounds weights to 8 bits, which makes another model of them.
  virtual bool quantizes() const { return false; }

  /// Of one matrix of the stack.
  virtual std::size_t packed_bytes(const matrix_spec& spec) const = 0;

  /// Puts whole rows, in the matrix's dtype and from `first_row` on, into `packed`, which starts as zeros. Threads may
  /// pack different rows at the same time.
  virtual void pack(const matrix_spec& spec, int first_row, std::span<const std::byte> rows,
                    std::span<std::byte> packed) const = 0;
};

}  // namespace dynamo
