// Included once for each instruction set.
#if defined(DYNAMO_AMX_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DYNAMO_AMX_INL
#undef DYNAMO_AMX_INL
#else
#define DYNAMO_AMX_INL
#endif

#include "kernels/cpu/bf16-inl.hpp"
#include "kernels/cpu/grid_attention-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dynamo::cpu::HWY_NAMESPACE {

// Products of bf16 on Intel's matrix unit. This version of Highway has no target for it, and the assembler needs none.
#if HWY_TARGET == HWY_AVX3 && HWY_ARCH_X86_64

static_assert(amx_rows == 2 * lanes && amx_pairs == lanes);

/// While it lives, this thread has eight tile registers of 16 rows of 16 floats.
class tile_registers {
public:
  tile_registers() {
    struct alignas(64) layout {
      std::array<std::uint8_t, 16> palette{1};
      std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
      std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr layout square;
    asm volatile("ldtilecfg %0" : : "m"(square));
  }
  tile_registers(const tile_registers&) = delete;
  tile_registers& operator=(const tile_registers&) = delete;
  /// Otherwise every context switch would save them.
  ~tile_registers() { asm volatile("tilerelease"); }
};

template <int Tile>
HWY_INLINE void load_tile(const float* from, std::ptrdiff_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
HWY_INLINE void store_tile(float* to, std::ptrdiff_t stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Sums, int Left, int Right>
HWY_INLINE void multiply_add_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

/// out = left · panel, for `amx_rows` rows and a multiple of `amx_pairs` pairs. A row's next pairs are `left_step` on.
/// A row's sums depend on that row alone, so those that only fill the tiles may hold anything.
HWY_INLINE void multiply_on_tiles(const float_rows& left, std::ptrdiff_t left_step, const float* panel, int pairs,
                                  const float_rows& out) {
  asm volatile("tilezero %tmm0\n tilezero %tmm1\n tilezero %tmm2\n tilezero %tmm3");
  const float* upper = left.data;
  for (int pair = 0; pair < pairs; pair += amx_pairs, upper += left_step, panel += amx_pairs * panel_width) {
    load_tile<4>(upper, left.stride);
    load_tile<6>(panel, panel_width);
    multiply_add_tiles<0, 4, 6>();
    load_tile<7>(panel + lanes, panel_width);
    multiply_add_tiles<1, 4, 7>();
    load_tile<5>(upper + lanes * left.stride, left.stride);
    multiply_add_tiles<2, 5, 6>();
    multiply_add_tiles<3, 5, 7>();
  }
  store_tile<0>(out[0], out.stride);
  store_tile<1>(out[0] + lanes, out.stride);
  store_tile<2>(out[lanes], out.stride);
  store_tile<3>(out[lanes] + lanes, out.stride);
}

struct amx_factors : bf16_factors {
  using registers = tile_registers;
  static constexpr int rows_at_once = amx_rows;
  static constexpr int inputs_at_once = amx_pairs;

  static HWY_INLINE void product(int /*rows*/, const float_rows& left, const float_rows& right, int panel_count,
                                 int pairs, const float_rows& out) {
    for (int p = 0; p < panel_count; ++p)
      multiply_on_tiles(left, amx_pairs, right[p], pairs, {out.data + p * panel_width, out.stride});
  }
};

/// Each row of `groups` gets `amx_rows` rows of `in`, in the order that a product reads them and padded with zeros.
inline void round_to_tiles(thread_pool& pool, int rows, float_rows in, float_rows groups) {
  pool.run(divide_up(rows, amx_rows), [&](int group, int /*thread*/) HWY_ATTR {
    const int count = in.columns;
    for (int row = 0; row < std::min(amx_rows, rows - group * amx_rows); ++row) {
      const float* const from = in[group * amx_rows + row];
      float* to = groups[group] + row * amx_pairs;
      int i = 0;
      for (; i + panel_width <= count; i += panel_width, to += amx_rows * amx_pairs)
        bf16_factors::store(hn::LoadU(floats, from + i), hn::LoadU(floats, from + i + lanes), to);
      if (i < count)
        bf16_factors::store(load_first(from + i, count - i), load_first(from + i + lanes, count - i - lanes), to);
    }
  });
}

/// Like `linear_in_bf16`, with wider strips: tiles use up their rows too fast to fetch them for fewer outputs.
inline void linear_on_amx(thread_pool& pool, int rows, float_rows in, const packed_matrix& weights, const float* bias,
                          float_rows out, const rounding_scratch& scratch) {
  constexpr int most_rows = most_rounded_rows / amx_rows * amx_rows;
  const int pairs = round_up(divide_up(weights.inputs, 2), amx_pairs);
  const float_rows groups{scratch.rows.data, amx_rows * pairs};
  const int strip_panels =
      std::max(std::min(divide_up(weights.panels(), 3 * pool.threads()), amx_strip_floats / (pairs * panel_width)),
               most_strip_panels);
  const int strips = divide_up(weights.panels(), strip_panels);
  for (int start = 0; start < rows; start += most_rows) {
    const int count = std::min(most_rows, rows - start);
    round_to_tiles(pool, count, {in[start], in.stride, weights.inputs}, groups);
    const int block_rows = round_up(rows_per_block(count, 2 * strips, pool.threads()), amx_rows);
    pool.run(divide_up(count, block_rows) * strips, [&](int task, int thread) HWY_ATTR {
      const int first_panel = task % strips * strip_panels;
      const int panel_count = std::min(strip_panels, weights.panels() - first_panel);
      const float_rows paired{scratch.strips[thread], pairs * panel_width};
      for (int p = 0; p < panel_count; ++p)
        std::fill(pair_inputs(weights, first_panel + p, paired[p]), paired[p + 1], 0.0F);

      const tile_registers registers;
      HWY_ALIGN std::array<float, amx_rows * panel_width> storage;
      const float_rows sums{storage.data(), panel_width};
      const int first_row = task / strips * block_rows;
      for (int row = first_row; row < std::min(count, first_row + block_rows); row += amx_rows) {
        const int taken = std::min(amx_rows, count - row);
        const float_rows to{out[start + row], out.stride};
        for (int p = 0; p < panel_count; ++p) {
          multiply_on_tiles({groups[row / amx_rows], amx_pairs}, amx_rows * amx_pairs, paired[p], pairs, sums);
          finish_tile(taken, sums, weights, first_panel + p, 1, bias, to);
        }
      }
    });
  }
}

#endif

}  // namespace dynamo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
