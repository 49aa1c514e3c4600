// Included once for each instruction set.
#if defined(DYNAMO_VECTORS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DYNAMO_VECTORS_INL
#undef DYNAMO_VECTORS_INL
#else
#define DYNAMO_VECTORS_INL
#endif

#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <array>
#include <numbers>
#include <type_traits>

#include "kernels/cpu/simd_kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace dynamo::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using float_tag = hn::ScalableTag<float>;
using vec = hn::Vec<float_tag>;
inline constexpr float_tag floats;
inline constexpr int lanes = static_cast<int>(hn::MaxLanes(floats));
static_assert(padding % (2 * lanes) == 0);

/// Calls `body(tag, index)` with whole vectors and then with single lanes, for arrays that have no padding.
template <class Body>
HWY_INLINE void for_each_vector(int count, const Body& body) {
  int index = 0;
  for (; index + lanes <= count; index += lanes)
    body(floats, index);
  for (; index < count; ++index)
    body(hn::CappedTag<float, 1>{}, index);
}

template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> load_as_floats(Tag tag, const T* from) {
  if constexpr (std::is_same_v<T, float>)
    return hn::LoadU(tag, from);
  else if constexpr (std::is_same_v<T, std::int8_t>)
    return hn::ConvertTo(tag, hn::PromoteTo(hn::RebindToSigned<Tag>{}, hn::LoadU(hn::Rebind<T, Tag>{}, from)));
  else
    return hn::PromoteTo(tag, hn::LoadU(hn::Rebind<T, Tag>{}, from));
}

/// The lanes below `count`, which may be any number.
HWY_INLINE hn::Mask<float_tag> first_lanes(int count) {
  return hn::FirstN(floats, std::clamp(count, 0, lanes));
}

/// Zeros from `count` on, which may be any number. It reads a whole vector, or nothing.
HWY_INLINE vec load_first(const float* from, int count) {
  return count <= 0 ? hn::Zero(floats) : hn::IfThenElseZero(first_lanes(count), hn::LoadU(floats, from));
}

HWY_INLINE float sum_of(vec v) {
  return hn::GetLane(hn::SumOfLanes(floats, v));
}

HWY_INLINE float max_of(vec v) {
  return hn::GetLane(hn::MaxOfLanes(floats, v));
}

/// exp(x) for x up to 0. It is 0 for NaN, and well before results turn subnormal, which is slow on many CPUs.
HWY_INLINE vec exp_or_zero(vec x) {
  const auto matters = hn::Gt(x, hn::Set(floats, -64));
  return hn::IfThenElseZero(matters, hn::Exp(floats, hn::IfThenElseZero(matters, x)));
}

/// 2^x for x up to 100, and never below 2^-64. Its relative error is 2e-7 for degree 6, and 6e-5 for degree 4.
template <int Degree>
HWY_INLINE vec power_of_two(vec x) {
  static constexpr auto taylor = [] {
    std::array<float, Degree + 1> terms{1};
    for (int n = 1; n <= Degree; ++n)
      terms[n] = static_cast<float>(terms[n - 1] * std::numbers::ln2 / n);
    return terms;
  }();
  // Adding this rounds to a whole number, and leaves that in the lowest bits.
  const vec rounder = hn::Set(floats, 0x1.8p23F);
  x = hn::Max(x, hn::Set(floats, -64));
  const vec whole = hn::Add(x, rounder);
  const vec fraction = hn::Sub(x, hn::Sub(whole, rounder));
  vec power = hn::Set(floats, taylor[Degree]);
  HWY_UNROLL(6)
  for (int n = Degree - 1; n >= 0; --n)
    power = hn::MulAdd(power, fraction, hn::Set(floats, taylor[n]));
  const hn::RebindToUnsigned<float_tag> words;
  return hn::BitCast(floats, hn::Add(hn::BitCast(words, power), hn::ShiftLeft<23>(hn::BitCast(words, whole))));
}

/// Like `exp_or_zero` at half the cost. It is 0 below -44, and its relative error grows to 3e-6 there.
HWY_INLINE vec quick_exp(vec x) {
  const vec exponent = hn::Mul(x, hn::Set(floats, std::numbers::log2e_v<float>));
  return hn::IfThenElseZero(hn::Gt(exponent, hn::Set(floats, -64)), power_of_two<6>(exponent));
}

}  // namespace dynamo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
