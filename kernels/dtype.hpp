#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>

namespace dynamo {

/// How weights or cached keys and values are stored. Snapshots hold these numbers. `f8` is E4M3, for weights only.
/// `int8` comes with scales, and only the CPU back end has it.
enum class dtype : std::uint8_t { f32, f16, bf16, f8, int8 };

inline constexpr float largest_f16 = 65504;

constexpr std::size_t size_of(dtype type) {
  if (type == dtype::f8 || type == dtype::int8)
    return 1;
  return type == dtype::f32 ? 4 : 2;
}

constexpr std::string_view name_of(dtype type) {
  constexpr std::array<std::string_view, 5> names{"f32", "f16", "bf16", "f8", "int8"};
  return names[static_cast<std::size_t>(type)];
}

inline float f16_to_float(std::uint16_t bits) {
  const std::uint32_t exponent = (bits >> 10U) & 0x1FU;
  const std::uint32_t fraction = bits & 0x3FFU;
  const std::uint32_t wide_exponent = exponent == 0x1F ? 0xFF : exponent + (127 - 15);
  const float magnitude = exponent == 0 ? static_cast<float>(fraction) * 0x1p-24F
                                        : std::bit_cast<float>(wide_exponent << 23U | fraction << 13U);
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

/// Rounds to nearest, ties to even. `value` must be within ±largest_f16.
inline std::uint16_t float_to_f16(float value) {
  const float magnitude = std::abs(value);
  const int exponent = magnitude < 0x1p-14F ? -14 : std::ilogb(magnitude);
  // The significand's leading bit, and any carry from rounding, add to the exponent field.
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return static_cast<std::uint16_t>((std::signbit(value) ? 0x8000 : 0) + (exponent + 14) * 1024 + significand);
}

/// Rounds to nearest, ties to even.
inline std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>(std::isnan(value) ? 0x7FC0U : (bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U);
}

inline float f8_to_float(std::uint8_t bits) {
  if ((bits & 0x7FU) == 0x7F)
    return std::numeric_limits<float>::quiet_NaN();
  // In the place of an f16's, the exponent has a bias that is larger by 8.
  return 256 * f16_to_float(static_cast<std::uint16_t>((bits & 0x80U) << 8U | (bits & 0x7FU) << 7U));
}

/// Element `index` of an array that need not be aligned.
inline float load_element(dtype type, const std::byte* array, std::size_t index) {
  if (type == dtype::f8)
    return f8_to_float(static_cast<std::uint8_t>(array[index]));
  if (type == dtype::f32) {
    float value = 0;
    std::memcpy(&value, array + index * sizeof value, sizeof value);
    return value;
  }
  std::uint16_t bits = 0;
  std::memcpy(&bits, array + index * sizeof bits, sizeof bits);
  return type == dtype::f16 ? f16_to_float(bits) : std::bit_cast<float>(std::uint32_t{bits} << 16U);
}

}  // namespace dynamo
