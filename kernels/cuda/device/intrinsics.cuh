/// All that the kernels use of the hardware beyond plain C++ and the indices of threads. It needs compute capability
/// 8.0. The tests put a header of their own in its place.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace dynamo::cuda {

template <class Arguments>
cudaError_t launch_kernel(void (*kernel)(Arguments), dim3 blocks, int threads, std::size_t shared_bytes,
                          cudaStream_t stream, Arguments arguments) {
  constexpr std::size_t granted_unasked = 48 << 10;
  // The limit belongs to the function and not to the launch, so every thread sets the same: what the smallest GPUs
  // have.
  constexpr int most_bytes = 99 << 10;
  const auto* function = reinterpret_cast<const void*>(kernel);
  if (shared_bytes > granted_unasked)
    if (const auto error = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes);
        error != cudaSuccess)
      return error;
  void* pointer = &arguments;
  return cudaLaunchKernel(function, blocks, dim3(threads), &pointer, shared_bytes, stream);
}

/// Aligned to 128 bytes.
__device__ inline std::byte* shared_memory() {
  extern __shared__ __align__(128) unsigned char block_memory[];
  return reinterpret_cast<std::byte*>(block_memory);
}

__device__ inline void sync_block() {
  __syncthreads();
}

/// These three, and the matrix instructions, need all the lanes of a warp.
__device__ inline void sync_warp() {
  __syncwarp();
}

template <class T>
__device__ T from_lane(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

template <class T>
__device__ T from_lane_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

__device__ inline int add_atomically(int* to, int amount) {
  return atomicAdd(to, amount);
}

__device__ inline std::uint32_t bits_of(float value) {
  return __float_as_uint(value);
}

__device__ inline float float_of(std::uint32_t bits) {
  return __uint_as_float(bits);
}

/// Good to about 22 bits.
__device__ inline float quick_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// For an angle from -pi to pi.
__device__ inline void quick_sincos(float angle, float& sine, float& cosine) {
  __sincosf(angle, &sine, &cosine);
}

/// Pairs have their first element in the low half.
__device__ inline std::uint32_t bf16_pair(float first, float second) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ inline std::uint32_t f16_pair(float first, float second) {
  std::uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ inline float widen_f16(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

/// Subnormal factors count.
__device__ inline std::uint32_t multiply_bf16_pairs(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
  return product;
}

/// Starts to fill 16 bytes of shared memory: the first `bytes` from global memory, and the rest with zeros. Both
/// addresses are aligned to 16.
__device__ inline void copy_later(void* to, const void* from, int bytes) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(to))),
      "l"(from), "r"(bytes)
      : "memory");
}

/// Makes this thread's copies since the last call into a group.
__device__ inline void close_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all of this thread's groups but the last `Open`.
template <int Open>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Open) : "memory");
}

/// Four 8 x 8 matrices of 16-bit elements from shared memory. Lane l names row l % 8 of matrix l / 8, and gets of each
/// matrix the elements 2 (l % 4) and the next of row l / 4, or if `Turned`, of that column.
template <bool Turned>
__device__ void load_matrices(std::uint32_t (&pairs)[4], const void* row) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(row));
  if constexpr (Turned)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
}

/// sums (16 x 8) += a (16 x 16) times b (16 x 8), in bf16 or f16. With g = lane / 4 and t = 2 (lane % 4), a lane has
/// the pairs of `a` that start at (g, t), (g + 8, t), (g, t + 8) and (g + 8, t + 8); those of `b` that start at (t, g)
/// and (t + 8, g) and run down; and the sums at (g, t), (g, t + 1), (g + 8, t) and (g + 8, t + 1).
template <bool IsBf16>
__device__ void multiply_add(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  if constexpr (IsBf16)
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, "
        "%2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  else
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace dynamo::cuda
