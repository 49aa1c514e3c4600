// Included once for each instruction set.
#if defined(DYNAMO_MATMUL_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DYNAMO_MATMUL_INL
#undef DYNAMO_MATMUL_INL
#else
#define DYNAMO_MATMUL_INL
#endif

#include <array>
#include <numbers>

#include "kernels/cpu/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dynamo::cpu::HWY_NAMESPACE {

inline constexpr int panel_width = 2 * lanes;
inline constexpr int vector_registers = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;

/// The right-hand side of a product: columns in panels of two vectors.
template <class T>
struct panels {
  const T* data;
  std::ptrdiff_t step;          ///< From one input to the next.
  std::ptrdiff_t panel_stride;  ///< From one panel to the next.

  /// What a product fetches for a later one meanwhile, and by how many bytes it goes on with each input.
  const std::byte* later = nullptr;
  std::ptrdiff_t later_step = 0;

  /// Has each of `tiles` products with these `count` panels fetch its part of as many that follow them. Otherwise the
  /// first would wait for memory, and the rest leave it idle.
  void spread_fetching(int count, int tiles) {
    later = reinterpret_cast<const std::byte*>(data + count * panel_stride);
    later_step = tiles > 1 ? divide_up(static_cast<int>(count * step * sizeof(T)), tiles) : 0;
  }
};

HWY_INLINE void fetch_for_later(const std::byte*& line, std::ptrdiff_t step) {
  __builtin_prefetch(line, /*for writing:*/ 0, /*into the second-level cache:*/ 2);
  line += step;
}

/// Two consecutive inputs in the room of one float. The left-hand side of a product with these holds such pairs too.
struct bf16_pair {
  float bits;
};

template <class T>
HWY_INLINE vec multiply_add(vec left, vec right, vec sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (std::is_same_v<T, bf16_pair>) {
    // This version of Highway has no target with the instruction, and the assembler needs none.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(left.raw), "v"(right.raw));
    return sum;
  }
#endif
  return hn::MulAdd(left, right, sum);
}

template <class T>
HWY_INLINE void load_panel(const T* from, vec& first, vec& second) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    const hn::RebindToUnsigned<float_tag> words;
    const auto pairs = hn::LoadU(words, reinterpret_cast<const std::uint32_t*>(from));
    first = hn::BitCast(floats, hn::ShiftLeft<16>(pairs));
    second = hn::BitCast(floats, hn::And(pairs, hn::Set(words, 0xFFFF0000U)));
  } else if constexpr (std::is_same_v<T, bf16_pair>) {
    load_panel(reinterpret_cast<const float*>(from), first, second);
  } else {
    first = load_as_floats(floats, from);
    second = load_as_floats(floats, from + lanes);
  }
}

/// out = left · right, for as many sums as fit in registers. Whatever the tile's shape, each sum is one chain of
/// multiply-adds in the order of the inputs, and that is why batching never changes a bit.
template <class T, int Rows, int Panels>
HWY_NOINLINE void multiply_tile(const float_rows& left, const panels<T>& right, int inputs, const float_rows& out) {
  constexpr int vectors = 2 * Panels;
  constexpr std::ptrdiff_t prefetch_elements = 4096 / sizeof(T);
  vec sums[Rows][vectors];  // Not std::array, whose constructor is compiled for another instruction set.
  HWY_UNROLL(24)
  for (int i = 0; i < Rows * vectors; ++i)
    sums[i / vectors][i % vectors] = hn::Zero(floats);

  const T* next = right.data;
  const std::byte* later = right.later;
  for (std::ptrdiff_t input = 0; input < inputs; ++input, next += right.step) {
    if constexpr (Rows > 1 && !std::is_same_v<T, float>)
      fetch_for_later(later, right.later_step);
    vec weights[vectors];
    HWY_UNROLL(2)
    for (int v = 0; v < vectors; v += 2) {
      const T* panel = next + v / 2 * right.panel_stride;
      hwy::Prefetch(panel + prefetch_elements);
      load_panel(panel, weights[v], weights[v + 1]);
    }
    HWY_UNROLL(6)
    for (int row = 0; row < Rows; ++row) {
      const vec factor = hn::Set(floats, left[row][input]);
      HWY_UNROLL(4)
      for (int v = 0; v < vectors; ++v)
        sums[row][v] = multiply_add<T>(factor, weights[v], sums[row][v]);
    }
  }

  const float_rows target = out;  // A copy, which the stores cannot alias.
  HWY_UNROLL(24)
  for (int i = 0; i < Rows * vectors; ++i)
    hn::StoreU(sums[i / vectors][i % vectors], floats, target[i / vectors] + i % vectors * lanes);
}

constexpr int panels_in_tile(int rows) {
  return 4 * rows + 6 <= vector_registers ? 2 : 1;
}

/// out = left · right, for up to `register_rows` rows.
template <class T, int Rows = register_rows>
HWY_INLINE void multiply(int rows, const float_rows& left, panels<T> right, int panel_count, int inputs,
                         float_rows out) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return multiply<T, Rows - 1>(rows, left, right, panel_count, inputs, out);
  }
  constexpr int most_panels = panels_in_tile(Rows);
  for (; panel_count >= most_panels; panel_count -= most_panels) {
    multiply_tile<T, Rows, most_panels>(left, right, inputs, out);
    right.data += most_panels * right.panel_stride;
    right.later += inputs * right.later_step;
    out.data += most_panels * panel_width;
  }
  if (panel_count > 0)
    multiply_tile<T, Rows, 1>(left, right, inputs, out);
}

/// x * sigmoid(gate).
HWY_INLINE vec gate_by(vec x, vec gate) {
  const vec small = quick_exp(hn::Neg(hn::Abs(gate)));
  const vec numerator = hn::IfThenElse(hn::Lt(gate, hn::Zero(floats)), hn::Mul(x, small), x);
  return hn::Div(numerator, hn::Add(hn::Set(floats, 1), small));
}

/// (1 + tanh(u)) / 2 is sigmoid(2u).
HWY_INLINE vec gelu_tanh(vec x) {
  constexpr float slope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi * std::numbers::log2e;
  const vec exponent =
      hn::Mul(x, hn::MulAdd(hn::Mul(x, x), hn::Set(floats, -0.044715F * slope), hn::Set(floats, -slope)));
  const vec most = hn::Set(floats, 64);
  const vec power = power_of_two<6>(hn::Min(exponent, most));
  return hn::IfThenZeroElse(hn::Gt(exponent, most), hn::Div(x, hn::Add(hn::Set(floats, 1), power)));
}

/// By formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
HWY_INLINE vec gelu_erf(vec x) {
  const vec one = hn::Set(floats, 1);
  const vec z = hn::Mul(hn::Abs(x), hn::Set(floats, std::numbers::sqrt2_v<float> / 2));
  const vec t = hn::Div(one, hn::MulAdd(z, hn::Set(floats, 0.3275911F), one));
  vec series = hn::Set(floats, 1.061405429F);
  for (const float coefficient : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0.0F})
    series = hn::MulAdd(series, t, hn::Set(floats, coefficient));
  const vec tail = hn::Mul(hn::Mul(series, hn::Set(floats, 0.5F)), exp_or_zero(hn::Neg(hn::Mul(z, z))));
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, hn::Zero(floats)), tail, hn::Sub(one, tail)));
}

/// Of a tile's outputs, while they are still in the nearest cache.
inline HWY_NOINLINE void apply(nonlinearity finish, int rows, float_rows tile) {
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < tile.columns; i += lanes) {
      const vec x = hn::LoadU(floats, tile[row] + i);
      hn::StoreU(finish == nonlinearity::gelu_tanh ? gelu_tanh(x) : gelu_erf(x), floats, tile[row] + i);
    }
  }
}

/// Takes one row of one panel from sums to outputs, while they are still in the nearest cache.
HWY_INLINE void finish_panel(const float* sums, const packed_matrix& weights, int panel, const float* bias,
                             float* out) {
  vec first = hn::LoadU(floats, sums);
  vec second = hn::LoadU(floats, sums + lanes);
  const int column = panel * (weights.gated ? lanes : panel_width);
  if (bias != nullptr) {
    first = hn::Add(first, hn::LoadU(floats, bias + column));
    second = hn::Add(second, hn::LoadU(floats, bias + column + (weights.gated ? weights.outputs / 2 : lanes)));
  }
  if (weights.gated) {
    hn::StoreU(hn::Mul(gate_by(first, first), second), floats, out + column);
  } else {
    hn::StoreU(first, floats, out + column);
    hn::StoreU(second, floats, out + column + lanes);
  }
}

/// `sums` are those of the panels from `first_panel` on.
HWY_INLINE void finish_tile(int rows, const float_rows& sums, const packed_matrix& weights, int first_panel,
                            int panel_count, const float* bias, const float_rows& out) {
  for (int row = 0; row < rows; ++row)
    for (int p = 0; p < panel_count; ++p)
      finish_panel(sums[row] + p * panel_width, weights, first_panel + p, bias, out[row]);
  if (weights.finish != nonlinearity::none)
    apply(weights.finish, rows, {out.data + first_panel * panel_width, out.stride, panel_count * panel_width});
}

inline constexpr int most_strip_panels = 2;

/// Computes `rows` of the outputs of the panels from `first_panel` on, whose weights are `strip`.
template <class T>
HWY_INLINE void compute_strip(int rows, float_rows in, panels<T> strip, int first_panel, int panel_count,
                              const packed_matrix& weights, const float* bias, float_rows out) {
  HWY_ALIGN std::array<float, register_rows * most_strip_panels * panel_width> storage;
  const float_rows sums{storage.data(), most_strip_panels * panel_width};
  const int calls = divide_up(panel_count, panels_in_tile(register_rows));
  strip.spread_fetching(panel_count, rows > register_rows ? calls * divide_up(rows, register_rows) : 1);
  for (int row = 0; row < rows; row += register_rows) {
    const int count = std::min(register_rows, rows - row);
    multiply(count, {in[row], in.stride}, strip, panel_count, in.columns, sums);
    strip.later += calls * in.columns * strip.later_step;
    finish_tile(count, sums, weights, first_panel, panel_count, bias, {out[row], out.stride});
  }
}

/// A task is a block of rows, which stays in the second-level cache from task to task, times a strip of panels.
template <class Body>
HWY_INLINE void for_each_strip(thread_pool& pool, int rows, const packed_matrix& weights, const Body& body) {
  if (rows == 0)
    return;
  // For a single row, one wide panel keeps up with memory, and more tasks divide more evenly among the threads.
  const int strip_panels = rows == 1 && lanes >= 16 ? 1 : most_strip_panels;
  constexpr int most_block_rows = 16 * register_rows;
  const int blocks = divide_up(rows, most_block_rows);
  const int block_rows = round_up(divide_up(rows, blocks), register_rows);
  const int strips = divide_up(weights.panels(), strip_panels);
  pool.run(blocks * strips, [&](int task, int /*thread*/) HWY_ATTR {
    const int row = task / strips * block_rows;
    const int panel = task % strips * strip_panels;
    body(index_range{row, std::min(block_rows, rows - row)},
         index_range{panel, std::min(strip_panels, weights.panels() - panel)});
  });
}

template <class T>
void linear_as(thread_pool& pool, int rows, float_rows in, const packed_matrix& weights, const float* bias,
               float_rows out) {
  for_each_strip(pool, rows, weights, [&](index_range block, index_range strip) HWY_ATTR {
    const panels<T> right{reinterpret_cast<const T*>(weights.data) + strip.first * weights.panel_elements(),
                          panel_width, weights.panel_elements()};
    compute_strip(block.count, {in[block.first], in.stride, weights.inputs}, right, strip.first, strip.count, weights,
                  bias, {out[block.first], out.stride});
  });
}

inline void linear(thread_pool& pool, int rows, float_rows in, const packed_matrix& weights, const float* bias,
                   float_rows out) {
  if (weights.type == dtype::bf16)
    linear_as<hwy::bfloat16_t>(pool, rows, in, weights, bias, out);
  else if (weights.type == dtype::f16)
    linear_as<hwy::float16_t>(pool, rows, in, weights, bias, out);
  else
    linear_as<float>(pool, rows, in, weights, bias, out);
}

}  // namespace dynamo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
