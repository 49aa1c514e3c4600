#include "media/preprocessing/line_filter.hpp"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "media/preprocessing/line_filter.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dynamo::media::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

void filter_lines(const line_filter& filter, const std::uint8_t* in, std::size_t line_bytes, std::uint8_t* out) {
  constexpr int bits = line_filter::fraction_bits;
  constexpr std::int32_t half = 1 << (bits - 1);
  const hn::ScalableTag<std::int32_t> sums;
  const hn::Rebind<std::uint8_t, decltype(sums)> bytes;
  const std::size_t lanes = hn::Lanes(sums);
  const std::int32_t* weights = filter.weights.data();
  for (const auto [first, count] : filter.windows) {
    const std::uint8_t* top = in + first * line_bytes;
    std::size_t at = 0;
    for (; at + 3 * lanes <= line_bytes; at += 3 * lanes) {
      auto a = hn::Set(sums, half);
      auto b = a;
      auto c = a;
      for (int tap = 0; tap < count; ++tap) {
        const std::uint8_t* from = top + tap * line_bytes + at;
        const auto weight = hn::Set(sums, weights[tap]);
        a = hn::Add(a, hn::Mul(weight, hn::PromoteTo(sums, hn::LoadU(bytes, from))));
        b = hn::Add(b, hn::Mul(weight, hn::PromoteTo(sums, hn::LoadU(bytes, from + lanes))));
        c = hn::Add(c, hn::Mul(weight, hn::PromoteTo(sums, hn::LoadU(bytes, from + 2 * lanes))));
      }
      hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<bits>(a)), bytes, out + at);
      hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<bits>(b)), bytes, out + at + lanes);
      hn::StoreU(hn::DemoteTo(bytes, hn::ShiftRight<bits>(c)), bytes, out + at + 2 * lanes);
    }
    for (; at < line_bytes; ++at) {
      std::int32_t sum = half;
      for (int tap = 0; tap < count; ++tap)
        sum += weights[tap] * top[tap * line_bytes + at];
      out[at] = static_cast<std::uint8_t>(std::clamp(sum >> bits, 0, 255));
    }
    weights += count;
    out += line_bytes;
  }
}

}  // namespace dynamo::media::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dynamo::media {

HWY_EXPORT(filter_lines);

void apply_filter(const line_filter& filter, const std::uint8_t* in, std::size_t line_bytes, std::uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(filter_lines)(filter, in, line_bytes, out);
}

}  // namespace dynamo::media
#endif
