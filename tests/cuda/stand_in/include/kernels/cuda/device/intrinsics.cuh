/// Takes the place of the header of this name, so that the kernels' own source runs on the CPU. That one says what each
/// function does.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "../../../../threads.hpp"
#include "kernels/dtype.hpp"

#define __launch_bounds__(...)

namespace dynamo::cuda {

using stand_in::blockDim;
using stand_in::blockIdx;
using stand_in::gridDim;
using stand_in::threadIdx;

using stand_in::close_copies;
using stand_in::copy_later;
using stand_in::shared_memory;
using stand_in::sync_block;

template <class Arguments>
cudaError_t launch_kernel(void (*kernel)(Arguments), dim3 blocks, int threads, std::size_t shared_bytes,
                          cudaStream_t stream, Arguments arguments) {
  return stand_in::launch([=] { kernel(arguments); }, blocks, threads, shared_bytes, stream);
}

inline void sync_warp() {
  stand_in::exchange(0, 0);
}

template <class T>
T from_lane(T value, int lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = stand_in::exchange(bits, lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T from_lane_xor(T value, int mask) {
  return from_lane(value, static_cast<int>(threadIdx.x % 32) ^ mask);
}

inline int add_atomically(int* to, int amount) {
  return (*to += amount) - amount;
}

inline std::uint32_t bits_of(float value) {
  return std::bit_cast<std::uint32_t>(value);
}

inline float float_of(std::uint32_t bits) {
  return std::bit_cast<float>(bits);
}

inline float quick_exp2(float x) {
  return std::exp2(x);
}

inline void quick_sincos(float angle, float& sine, float& cosine) {
  stand_in::require(std::abs(angle) < 4, "an angle is out of range");
  sine = std::sin(angle);
  cosine = std::cos(angle);
}

inline std::uint32_t bf16_pair(float first, float second) {
  return float_to_bf16(first) | std::uint32_t{float_to_bf16(second)} << 16U;
}

inline std::uint32_t f16_pair(float first, float second) {
  const auto narrow = [](float value) -> std::uint32_t {
    return std::abs(value) <= largest_f16 ? float_to_f16(value) : 0x7FFFU;
  };
  return narrow(first) | narrow(second) << 16U;
}

inline float widen_f16(std::uint16_t bits) {
  return f16_to_float(bits);
}

inline std::uint32_t multiply_bf16_pairs(std::uint32_t a, std::uint32_t b) {
  // In double, where these factors are not subnormal and so not slow.
  const auto product = [](std::uint32_t x, std::uint32_t y) {
    return static_cast<float>(double{float_of(x)} * float_of(y));
  };
  return bf16_pair(product(a << 16U, b << 16U), product(a & 0xFFFF0000U, b & 0xFFFF0000U));
}

template <int Open>
void await_copies() {
  stand_in::await_copies(Open);
}

template <bool Turned>
void load_matrices(std::uint32_t (&pairs)[4], const void* row) {
  stand_in::load_matrices(Turned, pairs, row);
}

template <bool IsBf16>
void multiply_add(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  stand_in::multiply_add(IsBf16, sums, a, b0, b1);
}

}  // namespace dynamo::cuda
