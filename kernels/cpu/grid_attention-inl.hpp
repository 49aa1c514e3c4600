// Included once for each instruction set.
#if defined(DYNAMO_GRID_ATTENTION_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DYNAMO_GRID_ATTENTION_INL
#undef DYNAMO_GRID_ATTENTION_INL
#else
#define DYNAMO_GRID_ATTENTION_INL
#endif

#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/cpu/matmul-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dynamo::cpu::HWY_NAMESPACE {

/// Attention's two products, in vector registers.
template <class Element>
struct vector_products {
  struct registers {};  ///< What a thread holds while it multiplies.
  static constexpr int rows_at_once = register_rows;
  static constexpr int inputs_at_once = 1;  ///< Zeros fill the factors up to a multiple of this.

  /// Each row of `right` is a panel.
  static HWY_INLINE void product(int rows, const float_rows& left, const float_rows& right, int panel_count, int inputs,
                                 const float_rows& out) {
    const panels<Element> typed{reinterpret_cast<const Element*>(right.data), panel_width, right.stride};
    multiply(rows, left, typed, panel_count, inputs, out);
  }
};

/// How attention keeps their factors. `bf16_factors` and `amx_factors` are the other ways.
struct float_factors : vector_products<float> {
  static constexpr int per_float = 1;
  static constexpr int exponential_degree = 6;

  /// Two vectors of consecutive inputs.
  static HWY_INLINE void store(vec first, vec second, float* to) {
    hn::StoreU(first, floats, to);
    hn::StoreU(second, floats, to + lanes);
  }

  /// A vector of outputs for each of two consecutive inputs.
  static HWY_INLINE void store_across(vec first, vec second, float* to) {
    hn::StoreU(first, floats, to);
    hn::StoreU(second, floats, to + panel_width);
  }
};

/// Attention of one head of a block of queries over all of their grid.
///
/// The grid's keys and values are laid out as panels a segment at a time, and each query's softmax is brought up to
/// date with each segment in turn. Scores are in powers of two.
template <class Factors>
class grid_attention {
public:
  grid_attention(const grid_task& task, const query_block& block, int head, int thread)
      : task_{task},
        block_{block},
        size_{task.head_size},
        column_{head * size_},
        sizes_{size_},
        inputs_{inputs_for(size_)},
        keys_{task.thread_scratch[thread], inputs_ * panel_width},
        values_{keys_.data + segment_keys * sizes_.padded_head, segment_keys / per_float * panel_width},
        scores_{values_.data + segment_keys * sizes_.padded_head, grid_sizes::score_stride},
        sums_{scores_[rows_at_once], sizes_.padded_head},
        queries_{sums_[rows_at_once], sizes_.padded_head / per_float},
        states_{queries_[block.rows], sizes_.state} {}

  void compute() {
    [[maybe_unused]] const typename Factors::registers registers;
    load_queries();
    for (int first = 0; first < block_.grid_rows; first += segment_keys) {
      const int keys = std::min(segment_keys, block_.grid_rows - first);
      load_keys(block_.first_grid_row + first, keys);
      load_values(block_.first_grid_row + first, keys);
      for (int query = 0; query < block_.rows; query += rows_at_once)
        take_segment(query, std::min(rows_at_once, block_.rows - query), keys);
    }
    write_outputs();
  }

private:
  static constexpr int rows_at_once = Factors::rows_at_once;
  static constexpr int per_float = Factors::per_float;
  static constexpr int segment_keys = grid_sizes::segment_keys;
  static constexpr int prefetch_rows = 8;

  static int inputs_for(int count) { return round_up(divide_up(count, per_float), Factors::inputs_at_once); }

  float* total_weight(int query) const { return states_[query] + sizes_.padded_head; }
  float* highest_score(int query) const { return total_weight(query) + padding / 2; }

  /// `part` is 0 for the query, 1 for the key and 2 for the value. Rows lie too far apart for the CPU to foresee.
  HWY_INLINE const float* head_of(int row, int part) const {
    const float* head = task_.qkv[row] + part * task_.heads * size_ + column_;
    for (int i = 0; i < size_; i += 16)
      hwy::Prefetch(head + prefetch_rows * task_.qkv.stride + i);
    return head;
  }

  HWY_INLINE void store_head(const float* from, int size, vec scale, float* to) const {
    for (int i = 0; i < size_; i += panel_width)
      Factors::store(hn::Mul(load_first(from + i, size - i), scale),
                     hn::Mul(load_first(from + i + lanes, size - i - lanes), scale), to + i / per_float);
  }

  void load_queries() {
    const vec scale = hn::Set(floats, std::numbers::log2e_v<float> / std::sqrt(static_cast<float>(size_)));
    std::fill(states_[0], states_[block_.rows], 0.0F);
    for (int query = 0; query < block_.rows; ++query) {
      store_head(head_of(block_.first_row + query, 0), size_, scale, queries_[query]);
      hn::StoreU(hn::Set(floats, std::numeric_limits<float>::lowest()), floats, highest_score(query));
    }
  }

  /// Here and in the next, what fills the last panel is zero.
  void load_keys(int first_row, int keys) {
    const int inputs = inputs_;
    float* const head = sums_.data;
    for (int key = 0; key < round_up(keys, panel_width); ++key) {
      store_head(head_of(first_row + std::min(key, keys - 1), 1), key < keys ? size_ : 0, hn::Set(floats, 1), head);
      float* const column = keys_[key / panel_width] + key % panel_width;
      HWY_UNROLL(4)
      for (int input = 0; input < inputs; ++input)
        column[input * panel_width] = head[input];
    }
  }

  void load_values(int first_row, int keys) {
    for (int key = 0; key < inputs_for(keys) * per_float; key += 2) {
      const float* first = head_of(first_row + std::min(key, keys - 1), 2);
      const float* second = head_of(first_row + std::min(key + 1, keys - 1), 2);
      const int first_size = key < keys ? size_ : 0;
      const int second_size = key + 1 < keys ? size_ : 0;
      for (int i = 0; i < round_up(size_, panel_width); i += lanes)
        Factors::store_across(load_first(first + i, first_size - i), load_first(second + i, second_size - i),
                              values_[i / panel_width] + key / per_float * panel_width + i % panel_width);
    }
  }

  void take_segment(int first_query, int count, int keys) {
    const int scored = round_up(keys, panel_width);
    Factors::product(count, {queries_[first_query], queries_.stride}, keys_, scored / panel_width, inputs_, scores_);
    vec highest[rows_at_once];
    vec decay[rows_at_once];
    for (int i = 0; i < count; ++i) {
      std::fill(scores_[i] + keys, scores_[i] + scored, std::numeric_limits<float>::lowest());
      const vec before = hn::LoadU(floats, highest_score(first_query + i));
      highest[i] = highest_of(scores_[i], scored, before);
      decay[i] = power_of_two<6>(hn::Sub(before, highest[i]));
      hn::StoreU(highest[i], floats, highest_score(first_query + i));
    }
    for (int i = 0; i < count; ++i) {
      float* const total = total_weight(first_query + i);
      hn::StoreU(hn::MulAdd(hn::LoadU(floats, total), decay[i], weigh(scores_[i], scored, highest[i])), floats, total);
    }
    Factors::product(count, scores_, values_, divide_up(size_, panel_width), inputs_for(keys), sums_);
    const int size = size_;
    for (int i = 0; i < count; ++i) {
      const float* const sums = sums_[i];
      float* const state = states_[first_query + i];
      for (int j = 0; j < size; j += lanes)
        hn::StoreU(hn::MulAdd(hn::LoadU(floats, state + j), decay[i], hn::LoadU(floats, sums + j)), floats, state + j);
    }
  }

  /// In every lane.
  static HWY_INLINE vec highest_of(const float* scores, int count, vec highest) {
    for (int i = 0; i < count; i += panel_width)
      highest = hn::Max(highest, hn::Max(hn::LoadU(floats, scores + i), hn::LoadU(floats, scores + i + lanes)));
    return hn::MaxOfLanes(floats, highest);
  }

  /// Turns scores into factors in place, and returns each lane's total.
  static HWY_INLINE vec weigh(float* scores, int count, vec highest) {
    constexpr int degree = Factors::exponential_degree;
    vec total = hn::Zero(floats);
    for (int i = 0; i < count; i += panel_width) {
      const vec first = power_of_two<degree>(hn::Sub(hn::LoadU(floats, scores + i), highest));
      const vec second = power_of_two<degree>(hn::Sub(hn::LoadU(floats, scores + i + lanes), highest));
      Factors::store(first, second, scores + i / per_float);
      total = hn::Add(total, hn::Add(first, second));
    }
    return total;
  }

  void write_outputs() {
    for (int query = 0; query < block_.rows; ++query) {
      const float* from = states_[query];
      float* to = task_.out[block_.first_row + query] + column_;
      const float scale = 1 / sum_of(hn::LoadU(floats, total_weight(query)));
      for_each_vector(size_, [&](auto tag, int i) HWY_ATTR {
        hn::StoreU(hn::Mul(hn::LoadU(tag, from + i), hn::Set(tag, scale)), tag, to + i);
      });
    }
  }

  const grid_task& task_;
  const query_block& block_;
  int size_;
  int column_;
  grid_sizes sizes_;
  int inputs_;          // The floats that a head's factors take.
  float_rows keys_;     // [panel of keys][element][key]
  float_rows values_;   // [panel of elements][key][element]
  float_rows scores_;   // [register row][key]
  float_rows sums_;     // [register row][element]
  float_rows queries_;  // [query][element]
  float_rows states_;   // [query]
};

template <class Factors>
void attend_in_grids(thread_pool& pool, const grid_task& task) {
  pool.run(static_cast<int>(task.blocks.size()) * task.heads, [&](int index, int thread) HWY_ATTR {
    grid_attention<Factors>{task, task.blocks[index / task.heads], index % task.heads, thread}.compute();
  });
}

}  // namespace dynamo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
