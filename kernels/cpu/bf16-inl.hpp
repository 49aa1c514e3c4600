// Included once for each instruction set.
#if defined(DYNAMO_BF16_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DYNAMO_BF16_INL
#undef DYNAMO_BF16_INL
#else
#define DYNAMO_BF16_INL
#endif

#include "kernels/cpu/grid_attention-inl.hpp"
#include "kernels/cpu/matmul-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dynamo::cpu::HWY_NAMESPACE {

// Products of pairs of bf16, for CPUs that have AVX512_BF16 as well.
#if HWY_TARGET == HWY_AVX3

static_assert(rounded_strip_width == most_strip_panels * panel_width);

/// All of `first` and then all of `second`, each rounded to the nearest bf16.
HWY_INLINE vec round_to_bf16(vec first, vec second) {
  vec rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded.raw) : "v"(first.raw), "v"(second.raw));
  return rounded;
}

/// The twin of `float_factors`.
struct bf16_factors : vector_products<bf16_pair> {
  static constexpr int per_float = 2;
  static constexpr int exponential_degree = 4;

  static HWY_INLINE void store(vec first, vec second, float* to) {
    hn::StoreU(round_to_bf16(first, second), floats, to);
  }

  static HWY_INLINE void store_across(vec first, vec second, float* to) {
    const hn::RebindToUnsigned<float_tag> words;
    const auto lane = hn::Iota(words, 0);
    const auto order = hn::Or(lane, hn::ShiftLeft<16>(hn::Add(lane, hn::Set(words, lanes))));
    const auto rounded = hn::BitCast(words, round_to_bf16(first, second));
    hn::StoreU(hn::BitCast(floats, decltype(rounded){_mm512_permutexvar_epi16(order.raw, rounded.raw)}), floats, to);
  }
};

/// A packed panel pairs two outputs of one input, and the instruction wants two inputs of one output. Turning it here
/// costs about 1%, and lets CPUs with and without the instruction share snapshots. Returns the end of what it wrote.
inline float* pair_inputs(const packed_matrix& weights, int index, float* to) {
  const auto* panel = reinterpret_cast<const std::uint32_t*>(weights.data) + index * weights.panel_elements() / 2;
  const int inputs = weights.inputs;
  constexpr int prefetch_words = 1024;
  const hn::RebindToUnsigned<float_tag> words;
  const auto high = hn::Set(words, 0xFFFF0000U);
  for (int input = 0; input < inputs; input += 2, panel += 2 * lanes, to += panel_width) {
    hwy::Prefetch(panel + prefetch_words);
    hwy::Prefetch(panel + prefetch_words + lanes);
    const auto even = hn::LoadU(words, panel);
    const auto odd = input + 1 < inputs ? hn::LoadU(words, panel + lanes) : hn::Zero(words);
    hn::StoreU(hn::BitCast(floats, hn::Or(hn::AndNot(high, even), hn::ShiftLeft<16>(odd))), floats, to);
    hn::StoreU(hn::BitCast(floats, hn::Or(hn::ShiftRight<16>(even), hn::And(high, odd))), floats, to + lanes);
  }
  return to;
}

inline void round_rows(thread_pool& pool, int rows, float_rows in, float_rows out) {
  constexpr int rows_per_task = 16;
  pool.run(divide_up(rows, rows_per_task), [&](int task, int /*thread*/) HWY_ATTR {
    const int count = in.columns;
    for (int row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row) {
      const float* const from = in[row];
      float* const to = out[row];
      int i = 0;
      for (; i + panel_width <= count; i += panel_width)
        bf16_factors::store(hn::LoadU(floats, from + i), hn::LoadU(floats, from + i + lanes), to + i / 2);
      if (i < count)
        bf16_factors::store(load_first(from + i, count - i), load_first(from + i + lanes, count - i - lanes),
                            to + i / 2);
    }
  });
}

/// A task is a strip of panels, which stays in the second-level cache, times a long block of rows.
inline void linear_in_bf16(thread_pool& pool, int rows, float_rows in, const packed_matrix& weights, const float* bias,
                           float_rows out, const rounding_scratch& scratch) {
  const int pairs = divide_up(weights.inputs, 2);
  const float_rows rounded{scratch.rows.data, round_up(pairs, padding) + padding / 2, pairs};
  const int strips = divide_up(weights.panels(), most_strip_panels);
  for (int start = 0; start < rows; start += most_rounded_rows) {
    const int count = std::min(most_rounded_rows, rows - start);
    round_rows(pool, count, {in[start], in.stride, weights.inputs}, rounded);
    const int block_rows = rows_per_block(count, strips, pool.threads());
    pool.run(divide_up(count, block_rows) * strips, [&](int task, int thread) HWY_ATTR {
      const int first_panel = task % strips * most_strip_panels;
      const int panel_count = std::min(most_strip_panels, weights.panels() - first_panel);
      const float_rows paired{scratch.strips[thread], pairs * panel_width};
      for (int p = 0; p < panel_count; ++p)
        pair_inputs(weights, first_panel + p, paired[p]);

      const panels<bf16_pair> strip{reinterpret_cast<const bf16_pair*>(paired.data), panel_width, paired.stride};
      const int row = task / strips * block_rows;
      compute_strip(std::min(block_rows, count - row), {rounded[row], rounded.stride, pairs}, strip, first_panel,
                    panel_count, weights, bias, {out[start + row], out.stride});
    });
  }
}

#endif

}  // namespace dynamo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
