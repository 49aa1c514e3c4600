/// A GPU's threads, as fibers. Blocks run one after another. Each warp runs alone as far as the next barrier, and each
/// lane as far as the next exchange, in an order that changes, so a missing barrier gives wrong results.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>

#include "machine.hpp"

namespace dynamo::stand_in {

inline thread_local uint3 threadIdx;
inline thread_local uint3 blockIdx;
inline thread_local uint3 blockDim;
inline thread_local uint3 gridDim;

cudaError_t launch(std::function<void()> kernel, dim3 blocks, int threads, std::size_t shared_bytes,
                   cudaStream_t stream);

/// It starts as NaNs.
std::byte* shared_memory();

void sync_block();

/// Returns what that lane has brought.
std::uint64_t exchange(std::uint64_t value, int lane);

/// The target holds NaNs until the copy is awaited.
void copy_later(void* to, const void* from, int bytes);
void close_copies();
void await_copies(std::size_t open);

void load_matrices(bool turned, std::uint32_t (&pairs)[4], const void* row);
void multiply_add(bool is_bf16, float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1);

}  // namespace dynamo::stand_in
