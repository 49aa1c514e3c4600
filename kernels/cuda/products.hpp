#pragma once

#include <cublasLt.h>

#include <map>
#include <memory>
#include <optional>
#include <tuple>

#include "kernels/cuda/buffers.hpp"
#include "kernels/gpu.hpp"

namespace dynamo::cuda {

/// `backend::linear`: through cuBLASLt where that has an algorithm, and otherwise by our own kernel.
class product_runner {
public:
  product_runner(int gpu, fast_paths paths) : gpu_{gpu}, paths_{paths} {}

  /// For each matrix, before `reserve`.
  void expect(const matrix_view& weights);
  absl::Status reserve(buffer_maker& maker, int rows);

  absl::Status run(launch_queue& queue, int rows, const rows_view& in, const matrix_view& weights, const float* bias,
                   const rows_view& out);

  const fast_paths& taken() const { return taken_; }

private:
  template <class Handle>
  using owner = std::shared_ptr<std::remove_pointer_t<Handle>>;

  struct library_plan {
    owner<cublasLtMatmulDesc_t> operation;
    owner<cublasLtMatrixLayout_t> weights;
    owner<cublasLtMatrixLayout_t> in;
    owner<cublasLtMatrixLayout_t> out;
    std::optional<cublasLtMatmulAlgo_t> algorithm;
  };

  bool suits_library(const matrix_view& weights, const rows_view& out) const;
  absl::StatusOr<library_plan> make_plan(int rows, const matrix_view& weights, const rows_view& out) const;
  absl::StatusOr<const library_plan*> plan_for(int rows, const matrix_view& weights, const rows_view& out);

  int gpu_;
  fast_paths paths_;
  fast_paths taken_{false, false, false};
  bool has_matrices_ = false;
  std::size_t largest_widened_ = 0;
  int widest_gated_ = 0;
  int widest_f8_input_ = 0;
  owner<cublasLtHandle_t> library_;
  std::byte* workspace_ = nullptr;
  rows_view ungated_;
  std::uint16_t* widened_ = nullptr;
  std::uint8_t* quantized_ = nullptr;
  float* input_scales_ = nullptr;
  std::map<std::tuple<int, int, int, bool, bool>, library_plan> plans_;
};

/// The same by our own kernel, for each head if the weights are a stack.
void multiply_rows(launch_queue& queue, const product_work& work);

}  // namespace dynamo::cuda
