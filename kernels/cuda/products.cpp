// cuBLASLt's matrices are column-major. Seen so, our weights are K x N and our inputs K x M, and the outputs, N x M,
// are the transposed weights times the inputs. That is also the one form in which it takes f8.
#include "kernels/cuda/products.hpp"

#include <algorithm>

namespace dynamo::cuda {
namespace {

/// What NVIDIA recommends from Hopper on.
constexpr std::size_t workspace_bytes = std::size_t{32} << 20U;

/// Where cuBLASLt cannot take f8, our kernel reads the least for a few rows, but has only a block for each 128 outputs.
/// Many rows, or few outputs, are quicker with a copy in bf16.
constexpr int least_rows_to_fill_gpu = 4096;

/// Prompts bring steps of every size.
constexpr std::size_t most_plans = 4096;

absl::Status check_library(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS)
    return absl::OkStatus();
  return make_error(absl::StatusCode::kInternal, "cuBLASLt fails: {}", cublasLtGetStatusString(status));
}

template <class Value>
absl::Status set_attribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, const Value& value) {
  return check_library(cublasLtMatmulDescSetAttribute(operation, name, &value, sizeof(Value)));
}

absl::Status set_scales(cublasLtMatmulDesc_t operation, const void* of_weights, const void* of_inputs) {
  DYNAMO_RETURN_IF_ERROR(set_attribute(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, of_weights));
  return set_attribute(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, of_inputs);
}

auto make_layout(cudaDataType type, int rows, int columns, int stride)
    -> absl::StatusOr<std::shared_ptr<std::remove_pointer_t<cublasLtMatrixLayout_t>>> {
  cublasLtMatrixLayout_t layout = nullptr;
  DYNAMO_RETURN_IF_ERROR(check_library(cublasLtMatrixLayoutCreate(&layout, type, rows, columns, stride)));
  return std::shared_ptr<std::remove_pointer_t<cublasLtMatrixLayout_t>>{layout, cublasLtMatrixLayoutDestroy};
}

}  // namespace

void multiply_rows(launch_queue& queue, const product_work& work) {
  const int tile_rows = work.rows <= short_tile_rows ? short_tile_rows : tall_tile_rows;
  multiply(queue, divide_up(work.rows, tile_rows), tile_rows, work);
}

void product_runner::expect(const matrix_view& weights) {
  const bool is_widened = weights.scales != nullptr && paths_.library_products && !suits_library(weights, {});
  if (weights.stack > 1 || (!is_widened && !suits_library(weights, {})))
    return;
  if (is_widened)
    largest_widened_ = std::max(largest_widened_, std::size_t(weights.rows) * weights.stride);
  has_matrices_ = true;
  widest_gated_ = std::max(widest_gated_, weights.gated ? weights.rows : 0);
  widest_f8_input_ = std::max(widest_f8_input_, weights.scales != nullptr ? weights.columns : 0);
}

bool product_runner::suits_library(const matrix_view& weights, const rows_view& out) const {
  if (weights.scales == nullptr)
    return paths_.library_products;
  return paths_.library_f8_products && weights.columns % scale_block == 0 && weights.rows % 16 == 0 && !out.is_full;
}

absl::Status product_runner::reserve(buffer_maker& maker, int rows) {
  if (!has_matrices_)
    return absl::OkStatus();
  DYNAMO_ASSIGN_OR_RETURN(workspace_, maker.scratch<std::byte>(workspace_bytes));
  DYNAMO_ASSIGN_OR_RETURN(ungated_, maker.scratch_rows(rows, widest_gated_));
  DYNAMO_ASSIGN_OR_RETURN(widened_, maker.scratch<std::uint16_t>(largest_widened_));
  const std::size_t inputs = std::size_t(round_up(rows, 4)) * widest_f8_input_;
  DYNAMO_ASSIGN_OR_RETURN(quantized_, maker.scratch<std::uint8_t>(inputs));
  DYNAMO_ASSIGN_OR_RETURN(input_scales_, maker.scratch<float>(inputs / scale_block));
  cublasLtHandle_t handle = nullptr;
  DYNAMO_RETURN_IF_ERROR(check_library(cublasLtCreate(&handle)));
  library_ = own_on_gpu(gpu_, handle, cublasLtDestroy);
  return absl::OkStatus();
}

absl::StatusOr<product_runner::library_plan> product_runner::make_plan(int rows, const matrix_view& weights,
                                                                       const rows_view& out) const {
  library_plan plan;
  cublasLtMatmulDesc_t operation = nullptr;
  DYNAMO_RETURN_IF_ERROR(check_library(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F)));
  plan.operation = {operation, cublasLtMatmulDescDestroy};
  DYNAMO_RETURN_IF_ERROR(set_attribute<std::int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
  const bool is_f8 = weights.scales != nullptr;
  if (is_f8) {
    DYNAMO_RETURN_IF_ERROR(set_attribute<std::int32_t>(operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                                                       CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F));
    DYNAMO_RETURN_IF_ERROR(set_attribute<std::int32_t>(operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                                                       CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F));
    DYNAMO_RETURN_IF_ERROR(set_scales(operation, weights.scales, input_scales_));
  }
  // The zeros that pad the rows of both factors are multiplied too, which keeps K a multiple of 8.
  const auto type = is_f8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
  DYNAMO_ASSIGN_OR_RETURN(plan.weights, make_layout(type, weights.stride, weights.rows, weights.stride));
  DYNAMO_ASSIGN_OR_RETURN(plan.in, make_layout(type, weights.stride, rows, weights.stride));
  DYNAMO_ASSIGN_OR_RETURN(plan.out,
                          make_layout(out.is_full ? CUDA_R_32F : CUDA_R_16BF, weights.rows, rows, out.stride));

  cublasLtMatmulPreference_t preference = nullptr;
  DYNAMO_RETURN_IF_ERROR(check_library(cublasLtMatmulPreferenceCreate(&preference)));
  const owner<cublasLtMatmulPreference_t> owned{preference, cublasLtMatmulPreferenceDestroy};
  const std::uint64_t room = workspace_bytes;
  DYNAMO_RETURN_IF_ERROR(check_library(
      cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &room, sizeof room)));
  // Partial sums must not be rounded to bf16.
  const std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  DYNAMO_RETURN_IF_ERROR(check_library(cublasLtMatmulPreferenceSetAttribute(
      preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions, sizeof reductions)));
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const auto status = cublasLtMatmulAlgoGetHeuristic(library_.get(), operation, plan.weights.get(), plan.in.get(),
                                                     plan.out.get(), plan.out.get(), preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED)
    DYNAMO_RETURN_IF_ERROR(check_library(status));
  if (status == CUBLAS_STATUS_SUCCESS && found > 0 && best.state == CUBLAS_STATUS_SUCCESS)
    plan.algorithm = best.algo;
  return plan;
}

absl::StatusOr<const product_runner::library_plan*> product_runner::plan_for(int rows, const matrix_view& weights,
                                                                             const rows_view& out) {
  const std::tuple key{rows, weights.rows, weights.stride, weights.scales != nullptr, out.is_full};
  if (const auto found = plans_.find(key); found != plans_.end())
    return &found->second;
  if (plans_.size() >= most_plans)
    plans_.clear();
  DYNAMO_ASSIGN_OR_RETURN(auto plan, make_plan(rows, weights, out));
  return &plans_.emplace(key, std::move(plan)).first->second;
}

absl::Status product_runner::run(launch_queue& queue, int rows, const rows_view& in, const matrix_view& weights,
                                 const float* bias, const rows_view& out) {
  DYNAMO_ASSERT(!in.is_full && in.columns == weights.columns && out.columns == weights.outputs());
  const bool is_f8 = weights.scales != nullptr;
  const int padded_rows = is_f8 ? round_up(rows, 4) : rows;
  const auto raw = weights.gated ? rows_view{ungated_.data, round_up(weights.rows, 8), weights.rows} : out;
  const library_plan* plan = nullptr;
  if (rows > 0 && suits_library(weights, raw)) {
    DYNAMO_ASSIGN_OR_RETURN(plan, plan_for(padded_rows, weights, raw));
  }
  if (plan == nullptr || !plan->algorithm) {
    if (is_f8 && (rows > tall_tile_rows || (rows > 0 && weights.rows < least_rows_to_fill_gpu)) &&
        std::size_t(weights.rows) * weights.stride <= largest_widened_) {
      auto wide = weights;
      wide.data = reinterpret_cast<std::byte*>(widened_);
      wide.scales = nullptr;
      wide.stride = in.stride;
      widen(queue, {weights, {reinterpret_cast<std::byte*>(widened_), wide.stride}});
      return run(queue, rows, in, wide, bias, out);
    }
    multiply_rows(queue, {in, weights, bias, out, rows});
    return absl::OkStatus();
  }
  if (is_f8) {
    quantize(queue, {in, rows, padded_rows, quantized_, input_scales_});
    DYNAMO_RETURN_IF_ERROR(set_scales(plan->operation.get(), weights.scales, input_scales_));
  }
  (is_f8 ? taken_.library_f8_products : taken_.library_products) = true;
  const float one = 1;
  const float zero = 0;
  DYNAMO_RETURN_IF_ERROR(check_library(
      cublasLtMatmul(library_.get(), plan->operation.get(), &one, weights.data, plan->weights.get(),
                     is_f8 ? static_cast<void*>(quantized_) : in.data, plan->in.get(), &zero, raw.data, plan->out.get(),
                     raw.data, plan->out.get(), &*plan->algorithm, workspace_, workspace_bytes, queue.stream)));
  if (weights.gated || bias != nullptr || weights.finish != nonlinearity::none)
    finish_product(queue, rows, {raw, out, bias, weights.gated, weights.finish});
  return absl::OkStatus();
}

}  // namespace dynamo::cuda
