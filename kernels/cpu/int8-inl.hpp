// Included once for each instruction set.
#if defined(DYNAMO_INT8_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DYNAMO_INT8_INL
#undef DYNAMO_INT8_INL
#else
#define DYNAMO_INT8_INL
#endif

#include <bit>

#include "kernels/cpu/matmul-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dynamo::cpu::HWY_NAMESPACE {

inline constexpr hn::RebindToSigned<float_tag> integers;
using int_vec = hn::Vec<hn::RebindToSigned<float_tag>>;

// A unit adds the products of a quad of weights and a quad of inputs to each lane, in as many turns as it has parts.

#if HWY_TARGET == HWY_SCALAR
struct plain_unit {
  static constexpr int parts = 1;
  static constexpr bool takes_offset = true;

  static HWY_INLINE int_vec part_of(int_vec weights, int /*part*/) { return weights; }

  static HWY_INLINE int_vec add_products(int_vec sum, int_vec weights, int_vec inputs) {
    for (int shift = 0; shift < 32; shift += 8)
      sum.raw += static_cast<std::uint8_t>(weights.raw >> shift) * static_cast<std::int8_t>(inputs.raw >> shift);
    return sum;
  }
};
#else
struct plain_unit {
  static constexpr int parts = 2;
  static constexpr bool takes_offset = true;

  static HWY_INLINE int_vec part_of(int_vec weights, int part) {
    return hn::And(part == 0 ? weights : hn::ShiftRight<8>(weights), hn::Set(integers, 0x00FF00FF));
  }

  static HWY_INLINE int_vec add_products(int_vec sum, int_vec weights, int_vec inputs) {
    const hn::Repartition<std::int16_t, float_tag> halves;
    auto upper = hn::Zero(integers);
    const auto lower = hn::ReorderWidenMulAccumulate(integers, hn::BitCast(halves, weights),
                                                     hn::BitCast(halves, inputs), hn::Zero(integers), upper);
    return hn::Add(sum, hn::RearrangeToOddPlusEven(lower, upper));
  }
};
#endif

// This version of Highway has no targets with these instructions, and the assembler needs none.
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
struct dot_unit {
  static constexpr int parts = 1;
  static constexpr bool takes_offset = true;

  static HWY_INLINE int_vec part_of(int_vec weights, int /*part*/) { return weights; }

  static HWY_INLINE int_vec add_products(int_vec sum, int_vec weights, int_vec inputs) {
    auto raw = sum.raw;
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(weights.raw), "v"(inputs.raw));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(weights.raw), "x"(inputs.raw));
#endif
    return int_vec{raw};
  }
};
#elif HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64
struct dot_unit {
  static constexpr int parts = 1;
  static constexpr bool takes_offset = false;

  static HWY_INLINE int_vec part_of(int_vec weights, int /*part*/) {
    return hn::Xor(weights, hn::Set(integers, static_cast<std::int32_t>(0x80808080U)));
  }

  static HWY_INLINE int_vec add_products(int_vec sum, int_vec weights, int_vec inputs) {
    auto raw = sum.raw;
    asm(".arch armv8.2-a+crypto+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(raw) : "w"(weights.raw), "w"(inputs.raw));
    return int_vec{raw};
  }
};
#else
using dot_unit = plain_unit;
#endif

template <class Unit>
HWY_INLINE void round_group(const float* from, int count, float* to) {
  constexpr int vectors = int8_group::inputs / lanes;
  vec values[vectors];
  vec most = hn::Zero(floats);
  HWY_UNROLL(8)
  for (int v = 0; v < vectors; ++v) {
    values[v] = count >= int8_group::inputs ? hn::LoadU(floats, from + v * lanes)
                                            : load_first(from + v * lanes, count - v * lanes);
    most = hn::Max(most, hn::Abs(values[v]));
  }
  const float largest = max_of(most);
  const vec factor = hn::Set(floats, int8_factor(largest));
  const hn::Rebind<std::int8_t, float_tag> bytes;
  int_vec total = hn::Zero(integers);
  HWY_UNROLL(8)
  for (int v = 0; v < vectors; ++v) {
    const int_vec rounded = hn::NearestInt(hn::Mul(values[v], factor));
    total = hn::Add(total, rounded);
    hn::StoreU(hn::DemoteTo(bytes, rounded), bytes, reinterpret_cast<std::int8_t*>(to) + v * lanes);
  }
  to[int8_group::scale] = largest / 127;
  to[int8_group::offset] =
      std::bit_cast<float>(-128U * static_cast<unsigned>(hn::GetLane(hn::SumOfLanes(integers, total))));
#if HWY_TARGET != HWY_SCALAR
  const hn::Repartition<std::int16_t, float_tag> halves;
  for (int i = 0; Unit::parts == 2 && i < int8_group::quads; i += lanes) {
    const auto pairs = hn::BitCast(halves, hn::LoadU(floats, to + i));
    hn::StoreU(hn::BitCast(floats, hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs))), floats, to + i);
    hn::StoreU(hn::BitCast(floats, hn::ShiftRight<8>(pairs)), floats, to + int8_group::quads + i);
  }
#endif
}

/// The twin of `multiply_tile`. Each sum is one chain of multiply-adds, over the groups' exact integer sums.
template <class Unit, int Rows, int Panels>
HWY_NOINLINE void multiply_int8_tile(const float_rows& rounded, const panels<std::int32_t>& right, int quads,
                                     const float_rows& out) {
  constexpr int vectors = 2 * Panels;
  constexpr std::ptrdiff_t prefetch_elements = 1024;
  const float_rows target = out;  // Copies, which the stores cannot alias.
  const std::ptrdiff_t panel_stride = right.panel_stride;
  float_rows left = rounded;
  const auto bits_of = [](float word) HWY_ATTR { return hn::BitCast(integers, hn::Set(floats, word)); };
  const std::int32_t* next = right.data;
  const std::byte* later = right.later;
  for (int first = 0; first < quads; first += int8_group::quads, left.data += int8_group::floats) {
    int_vec sums[Rows][vectors];
    HWY_UNROLL(24)
    for (int i = 0; i < Rows * vectors; ++i)
      sums[i / vectors][i % vectors] = bits_of(Unit::takes_offset ? left[i / vectors][int8_group::offset] : 0);
    const int count = std::min(int8_group::quads, quads - first);
    int quad = 0;
    do {
      if constexpr (Rows > 1)
        fetch_for_later(later, right.later_step);
      HWY_UNROLL(2)
      for (int part = 0; part < Unit::parts; ++part) {
        int_vec weights[vectors];
        HWY_UNROLL(4)
        for (int v = 0; v < vectors; ++v) {
          const std::int32_t* from = next + v / 2 * panel_stride + v % 2 * lanes;
          if (part == 0 && (lanes == 16 || v % 2 == 0))
            hwy::Prefetch(from + prefetch_elements);
          weights[v] = Unit::part_of(hn::LoadU(integers, from), part);
        }
        HWY_UNROLL(6)
        for (int row = 0; row < Rows; ++row) {
          const int_vec inputs = bits_of(left[row][part * int8_group::quads + quad]);
          HWY_UNROLL(4)
          for (int v = 0; v < vectors; ++v)
            sums[row][v] = Unit::add_products(sums[row][v], weights[v], inputs);
        }
      }
      next += panel_width;
    } while (++quad < count);
    HWY_UNROLL(6)
    for (int row = 0; row < Rows; ++row) {
      const vec scale = hn::Set(floats, left[row][int8_group::scale]);
      HWY_UNROLL(4)
      for (int v = 0; v < vectors; ++v) {
        float* const to = target[row] + v * lanes;
        hn::StoreU(hn::MulAdd(hn::ConvertTo(floats, sums[row][v]), scale, hn::LoadU(floats, to)), floats, to);
      }
    }
  }
  for (int v = 0; v < vectors; ++v) {
    const vec scales = hn::BitCast(floats, hn::LoadU(integers, next + v / 2 * panel_stride + v % 2 * lanes));
    for (int row = 0; row < Rows; ++row)
      hn::StoreU(hn::Mul(hn::LoadU(floats, target[row] + v * lanes), scales), floats, target[row] + v * lanes);
  }
}

/// `out` starts as zeros.
template <class Unit, int Rows = register_rows>
HWY_INLINE void multiply_int8(int rows, const float_rows& left, panels<std::int32_t> right, int panel_count, int quads,
                              float_rows out) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return multiply_int8<Unit, Rows - 1>(rows, left, right, panel_count, quads, out);
  }
  if constexpr (panels_in_tile(Rows) == 2 && Unit::parts == 1) {
    if (panel_count == 2)
      return multiply_int8_tile<Unit, Rows, 2>(left, right, quads, out);
  }
  for (; panel_count > 0; --panel_count, right.data += right.panel_stride, out.data += panel_width)
    multiply_int8_tile<Unit, Rows, 1>(left, right, quads, out);
}

template <class Unit>
void linear_in_int8(thread_pool& pool, int rows, float_rows in, const packed_matrix& weights, const float* bias,
                    float_rows out, float_rows scratch) {
  constexpr int rows_per_task = 16;
  const int groups = divide_up(weights.inputs, int8_group::inputs);
  const float_rows rounded{scratch.data, round_up(groups * int8_group::floats, padding) + padding / 2};
  pool.run(divide_up(rows, rows_per_task), [&](int task, int /*thread*/) HWY_ATTR {
    for (int row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row)
      for (int group = 0; group < groups; ++group)
        round_group<Unit>(in[row] + group * int8_group::inputs, weights.inputs - group * int8_group::inputs,
                          rounded[row] + group * int8_group::floats);
  });
  for_each_strip(pool, rows, weights, [&](index_range block, index_range strip) HWY_ATTR {
    panels<std::int32_t> right{
        reinterpret_cast<const std::int32_t*>(weights.data) + strip.first * weights.panel_elements(), panel_width,
        weights.panel_elements()};
    HWY_ALIGN std::array<float, register_rows * most_strip_panels * panel_width> storage;
    const float_rows sums{storage.data(), most_strip_panels * panel_width};
    right.spread_fetching(strip.count, divide_up(block.count, register_rows));
    for (int row = block.first; row < block.end();
         row += register_rows, right.later += weights.quads() * right.later_step) {
      const int count = std::min(register_rows, block.end() - row);
      for (float* zero = sums[0]; zero < sums[count]; zero += lanes)
        hn::Store(hn::Zero(floats), floats, zero);
      multiply_int8<Unit>(count, {rounded[row], rounded.stride}, right, strip.count, weights.quads(), sums);
      finish_tile(count, sums, weights, strip.first, strip.count, bias, {out[row], out.stride});
    }
  });
}

}  // namespace dynamo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
