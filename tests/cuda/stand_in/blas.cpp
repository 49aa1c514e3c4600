// cuBLASLt, with the conditions and the layouts of scales that its manual gives.
#include <cublasLt.h>

#include <cstring>
#include <vector>

#include "base/index_range.hpp"
#include "kernels/dtype.hpp"
#include "machine.hpp"

namespace dynamo::stand_in {
namespace {

/// Column-major.
struct blas_layout {
  cudaDataType type;
  int rows;
  int columns;
  std::size_t stride;

  dtype element() const {
    require(type == CUDA_R_32F || type == CUDA_R_16BF || type == CUDA_R_8F_E4M3, "an unknown type");
    if (type == CUDA_R_8F_E4M3)
      return dtype::f8;
    return type == CUDA_R_32F ? dtype::f32 : dtype::bf16;
  }

  std::size_t bytes() const { return ((columns - 1) * stride + rows) * size_of(element()); }
};

struct blas_operation {
  std::int32_t turns_a = CUBLAS_OP_N;
  std::int32_t a_mode = 0;
  std::int32_t b_mode = 0;
  const float* a_scales = nullptr;
  const float* b_scales = nullptr;
};

blas_operation& operation_of(cublasLtMatmulDesc_t handle) {
  return *reinterpret_cast<blas_operation*>(handle);
}

const blas_layout& layout_of(cublasLtMatrixLayout_t handle) {
  return *reinterpret_cast<const blas_layout*>(handle);
}

bool is_supported(const blas_operation& how, const blas_layout& a, const blas_layout& b, const blas_layout& d) {
  require(how.turns_a == CUBLAS_OP_T && a.rows == b.rows && d.rows == a.columns && d.columns == b.columns &&
              a.type == b.type,
          "the shapes of a product do not fit");
  for (const auto* each : {&a, &b, &d})
    require(each->stride >= std::size_t(each->rows) && each->stride * size_of(each->element()) % 16 == 0,
            "a bad leading dimension");
  if (a.type == CUDA_R_16BF)
    return how.a_mode == 0 && how.b_mode == 0;
  return setting("capability", 90) == 90 && how.a_mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F &&
         how.b_mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F && how.a_scales != nullptr && how.b_scales != nullptr &&
         d.rows % 4 == 0 && d.columns % 4 == 0;
}

/// Its columns, end to end. `scale_at` takes a column and a run of 128 rows.
std::vector<float> widen(const void* data, const blas_layout& layout, const std::function<float(int, int)>& scale_at) {
  const auto type = layout.element();
  std::vector<float> values(std::size_t(layout.rows) * layout.columns);
  for (int column = 0; column < layout.columns; ++column)
    for (int row = 0; row < layout.rows; ++row)
      values[column * layout.rows + row] =
          load_element(type, static_cast<const std::byte*>(data), column * layout.stride + row) *
          (type == dtype::f8 ? scale_at(column, row / 128) : 1);
  return values;
}

[[gnu::no_sanitize("address", "undefined")]] float dot_product(const float* a, const float* b, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i)
    sum += a[i] * b[i];
  return sum;
}

}  // namespace
}  // namespace dynamo::stand_in

using namespace dynamo::stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
std::size_t cublasLtGetVersion() {
  return 0;
}

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) {
  return "an error of the stand-in";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = reinterpret_cast<cublasLtHandle_t>(new int{current_gpu()});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  delete reinterpret_cast<int*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type, std::uint64_t rows,
                                          std::uint64_t columns, std::int64_t stride) {
  *handle = reinterpret_cast<cublasLtMatrixLayout_t>(
      new blas_layout{type, static_cast<int>(rows), static_cast<int>(columns), static_cast<std::size_t>(stride)});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  delete &layout_of(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t sums,
                                        cudaDataType_t scalars) {
  require(sums == CUBLAS_COMPUTE_32F && scalars == CUDA_R_32F, "an unknown type");
  *handle = reinterpret_cast<cublasLtMatmulDesc_t>(new blas_operation);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
  delete &operation_of(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t name,
                                              const void* value, std::size_t bytes) {
  const auto take = [&](cublasLtMatmulDescAttributes_t wanted, auto& field) {
    if (name == wanted && bytes == sizeof field)
      std::memcpy(&field, value, bytes);
    return name == wanted && bytes == sizeof field;
  };
  auto& how = operation_of(handle);
  return take(CUBLASLT_MATMUL_DESC_TRANSA, how.turns_a) || take(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, how.a_mode) ||
                 take(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, how.b_mode) ||
                 take(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, how.a_scales) ||
                 take(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, how.b_scales)
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) {
  *handle = new cublasLtMatmulPreferenceOpaque_t;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t /*handle*/,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void* /*value*/,
                                                    std::size_t bytes) {
  return bytes == (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4) ? CUBLAS_STATUS_SUCCESS
                                                                             : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t how,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t /*preference*/, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  *found = is_supported(operation_of(how), layout_of(a), layout_of(b), layout_of(d)) ? 1 : 0;
  results[0] = {};
  return *found > 0 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* /*c*/, cublasLtMatrixLayout_t /*c_layout*/, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* /*algorithm*/,
                              void* workspace, std::size_t workspace_bytes, cudaStream_t stream) {
  const auto how = operation_of(operation);
  const auto of_a = layout_of(a_layout);
  const auto of_b = layout_of(b_layout);
  const auto of_d = layout_of(d_layout);
  require(*reinterpret_cast<int*>(handle) == current_gpu() && is_supported(how, of_a, of_b, of_d) &&
              *static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0,
          "a product that is not supported");
  for (const auto& [data, bytes] :
       {std::pair{a, of_a.bytes()}, {b, of_b.bytes()}, {d, of_d.bytes()}, {workspace, workspace_bytes}})
    require(reinterpret_cast<std::uintptr_t>(data) % 256 == 0 && kind_of(data, bytes) == memory_kind::device,
            "a matrix is misaligned, or not in the GPU's memory");
  const int terms = is_broken(of_a.type == CUDA_R_16BF ? "library" : "f8_library") ? of_a.rows / 2 : of_a.rows;
  const auto error = enqueue(stream, [=] {
    const int runs = dynamo::round_up(dynamo::divide_up(of_a.rows, 128), 4);
    const auto left = widen(a, of_a, [&](int column, int run) { return how.a_scales[column / 128 * runs + run]; });
    const auto right = widen(b, of_b, [&](int column, int run) { return how.b_scales[run * of_b.columns + column]; });
    for (int column = 0; column < of_d.columns; ++column) {
      for (int row = 0; row < of_d.rows; ++row) {
        const float sum = dot_product(&left[row * of_a.rows], &right[column * of_a.rows], terms);
        if (of_d.type == CUDA_R_32F)
          static_cast<float*>(d)[column * of_d.stride + row] = sum;
        else
          static_cast<std::uint16_t*>(d)[column * of_d.stride + row] = dynamo::float_to_bf16(sum);
      }
    }
  });
  return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
