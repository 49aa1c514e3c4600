/// What the CUDA back end's opaque buffers are, and how they come to be.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <utility>

#include "kernels/backend.hpp"
#include "kernels/cuda/device/launches.hpp"
#include "kernels/cuda/runtime.hpp"

namespace dynamo::cuda {

/// Rows as the checkpoint has them, padded to 16 bytes. All but f8 become bf16.
class row_packer : public matrix_packer {
public:
  std::string matrix_layout() const override { return "cuda rows"; }
  bool keeps_f8() const override { return true; }
  std::size_t packed_bytes(const matrix_spec& spec) const override;
  void pack(const matrix_spec& spec, int first_row, std::span<const std::byte> rows,
            std::span<std::byte> packed) const override;
};

template <class Interface, class View>
struct gpu_buffer final : Interface {
  gpu_buffer(memory_owner owned, const View& typed) : memory{std::move(owned)}, view{typed} {}

  memory_owner memory;
  View view;
};

using matrix_on_gpu = gpu_buffer<device_matrix, matrix_view>;
using vector_on_gpu = gpu_buffer<device_vector, const float*>;
using rows_on_gpu = gpu_buffer<activations, rows_view>;

class pool_on_gpu final : public kv_pool {
public:
  pool_on_gpu(const kv_spec& spec, kv_layout layout, memory_owner memory)
      : spec_{spec}, layout_{std::move(layout)}, memory_{std::move(memory)} {}

  const kv_layout& layout() const override { return layout_; }
  std::span<std::byte> memory() override {
    return {memory_.get(), layout_.blocks * layout_.layers.front().block_stride};
  }
  kv_view view(int layer) const;

private:
  kv_spec spec_;
  kv_layout layout_;
  memory_owner memory_;
};

inline const matrix_view& view_of(const device_matrix& matrix) {
  return static_cast<const matrix_on_gpu&>(matrix).view;
}

inline const rows_view& view_of(const activations& rows) {
  return static_cast<const rows_on_gpu&>(rows).view;
}

inline const float* view_of(const device_vector* vector) {
  return vector == nullptr ? nullptr : static_cast<const vector_on_gpu*>(vector)->view;
}

inline norm_view view_of(normalization norm) {
  return {view_of(norm.scale), view_of(norm.shift), norm.epsilon};
}

inline kv_view view_of(const kv_pool& pool, int layer) {
  return static_cast<const pool_on_gpu&>(pool).view(layer);
}

/// Makes buffers on one GPU. They are filled by the stream, and so are ready for whatever is queued on it later.
class buffer_maker {
public:
  buffer_maker(int gpu, cudaStream_t stream) : gpu_{gpu}, stream_{stream} {}

  /// All that it has ever allocated.
  std::uint64_t bytes() const { return bytes_; }

  absl::StatusOr<std::unique_ptr<matrix_on_gpu>> make_matrix(const matrix_spec& spec,
                                                             std::span<const std::byte> packed);
  absl::StatusOr<std::unique_ptr<vector_on_gpu>> make_vector(std::span<const float> values);
  absl::StatusOr<std::unique_ptr<rows_on_gpu>> make_rows(int rows, int columns, precision kind);
  absl::StatusOr<std::unique_ptr<pool_on_gpu>> make_pool(const kv_spec& spec);

  /// These two last as long as this does.
  absl::StatusOr<rows_view> scratch_rows(int rows, int columns);

  template <class T>
  absl::StatusOr<T*> scratch(std::size_t count) {
    DYNAMO_ASSIGN_OR_RETURN(auto memory, allocate_zeros(count * sizeof(T)));
    return reinterpret_cast<T*>(scratch_.emplace_back(std::move(memory)).get());
  }

private:
  struct upload_stage {
    memory_owner pinned;
    event_owner emptied;
  };

  absl::StatusOr<memory_owner> allocate_zeros(std::size_t bytes);
  absl::Status upload(std::span<const std::byte> from, std::byte* to);

  int gpu_;
  cudaStream_t stream_;
  std::uint64_t bytes_ = 0;
  std::array<upload_stage, 2> stages_;  // One is filled while the other is sent.
  std::size_t uploads_ = 0;
  std::vector<memory_owner> scratch_;
};

}  // namespace dynamo::cuda
