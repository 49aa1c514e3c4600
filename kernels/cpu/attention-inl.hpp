// Included once for each instruction set.
#if defined(DYNAMO_ATTENTION_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DYNAMO_ATTENTION_INL
#undef DYNAMO_ATTENTION_INL
#else
#define DYNAMO_ATTENTION_INL
#endif

#include <cmath>
#include <limits>

#include "kernels/cpu/matmul-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dynamo::cpu::HWY_NAMESPACE {

/// Positions from `first` up to, but without, `end`.
struct position_range {
  int first;
  int end;
};

/// The positions that some token from `first_position` to `last_position` sees.
HWY_INLINE position_range seen_from(int first_position, int last_position, int window) {
  return {window == 0 ? 0 : std::max(0, first_position + 1 - window), last_position + 1};
}

HWY_INLINE position_range segments_of(const token_tile& tile, int window) {
  const auto seen = seen_from(tile.first_position, tile.first_position + tile.tokens - 1, window);
  return {seen.first / segment_positions, divide_up(seen.end, segment_positions)};
}

/// Attention of one tile's queries that share one KV head.
///
/// A segment's keys and values are first widened into scratch memory, which hides the blocks' size and placement from
/// the arithmetic. Each query then gets a part: a softmax over that segment alone, not yet divided by its total. A part
/// does not depend on the queries beside it, and parts are merged in order, whichever thread computed them.
class head_attention {
public:
  head_attention(const attention_task& task, const token_tile& tile, int kv_head, int thread)
      : task_{task},
        tile_{tile},
        kv_head_{kv_head},
        sizes_{task.kv.shape},
        head_size_{task.kv.shape.head_size},
        value_size_{task.kv.shape.value_size()},
        query_count_{tile.tokens * sizes_.group},
        keys_{task.thread_scratch[thread], attention_sizes::key_stride},
        values_{keys_.data + sizes_.segment(), sizes_.padded_head},
        queries_{values_.data + sizes_.segment(), sizes_.part},
        merged_{queries_.data + sizes_.tile(), sizes_.part},
        scores_{merged_.data + sizes_.tile(), segment_positions},
        parts_{scores_[register_rows], sizes_.part} {}

  void compute_whole() {
    load_queries();
    std::fill(merged_[0], merged_[query_count_], 0.0F);
    const auto segments = segments_of(tile_, task_.window);
    for (int segment = segments.first; segment < segments.end; ++segment) {
      load_segment(segment);
      for (int query = 0; query < query_count_; query += register_rows) {
        const int count = std::min(register_rows, query_count_ - query);
        if (compute_parts(segment, query, count, parts_))
          for (int i = 0; i < count; ++i)
            merge(parts_[i], merged_[query + i]);
      }
    }
    write_outputs();
  }

  /// For a tile of one token: leaves a row of `parts` for each query.
  void compute_segment(int segment, float_rows parts) {
    load_queries();
    load_segment(segment);
    for (int query = 0; query < query_count_; query += register_rows)
      compute_parts(segment, query, std::min(register_rows, query_count_ - query), {parts[query], parts.stride});
  }

  /// Finishes what `compute_segment` left for consecutive segments.
  void merge_segments(int segments, float_rows parts) {
    std::fill(merged_[0], merged_[query_count_], 0.0F);
    for (int part = 0; part < segments * query_count_; ++part)
      merge(parts[part], merged_[part % query_count_]);
    write_outputs();
  }

private:
  static constexpr int prefetch_positions = 32;

  /// Consecutive positions of one block.
  template <class T>
  struct kv_piece {
    const T* keys;
    const T* values;
    const float* scales;  ///< In int8.
  };

  float& highest_score(float* part) const { return part[sizes_.padded_head]; }
  float& total_weight(float* part) const { return part[sizes_.padded_head + 1]; }

  float* head_in(const float_rows& rows, int first_row, int query, int size) const {
    const std::ptrdiff_t head = kv_head_ * sizes_.group + query % sizes_.group;
    return rows[first_row + query / sizes_.group] + head * size;
  }

  /// What some queries see of a segment, counted from its start. It may be empty.
  position_range seen_in(int segment, int first_query, int count) const {
    const auto seen = seen_from(tile_.first_position + first_query / sizes_.group,
                                tile_.first_position + (first_query + count - 1) / sizes_.group, task_.window);
    const int start = segment * segment_positions;
    return {std::max(seen.first - start, 0), std::min(seen.end - start, segment_positions)};
  }

  void load_queries() {
    const vec scale = hn::Set(floats, task_.kv.shape.score_scale());
    for (int query = 0; query < query_count_; ++query) {
      const float* from = head_in(task_.qkv, tile_.first_row, query, head_size_);
      for (int i = 0; i < head_size_; i += lanes)
        hn::StoreU(hn::Mul(hn::LoadU(floats, from + i), scale), floats, queries_[query] + i);
    }
  }

  void load_segment(int segment) {
    if (task_.kv.type == dtype::f16)
      load_segment_as<hwy::float16_t>(segment);
    else if (task_.kv.type == dtype::int8)
      load_segment_as<std::int8_t>(segment);
    else
      load_segment_as<float>(segment);
  }

  /// The values are the start of the keys, so only the keys' transposition is work.
  template <class T>
  void load_latent_segment(int segment) {
    const auto& kv = task_.kv;
    const auto seen = seen_in(segment, 0, query_count_);
    for (int offset = seen.first; offset < seen.end; ++offset) {
      const int position = segment * segment_positions + offset;
      const T* from = kv.keys<T>(tile_.blocks[position / kv.block_size], 0) + position % kv.block_size * head_size_;
      widen<1>(from, from, 0, 1, {values_[offset], values_.stride, head_size_}, nullptr, nullptr);
      for (int i = 0; i < head_size_; ++i)
        keys_[i][offset] = values_[offset][i];
    }
  }

  template <class T>
  void load_segment_as(int segment) {
    if constexpr (sizeof(T) > 1) {
      if (task_.kv.shape.latent_size > 0)
        return load_latent_segment<T>(segment);
    }
    const int block_size = task_.kv.block_size;
    const int size = head_size_;
    const int piece = std::min(block_size, segment_positions);
    const int last_piece = (tile_.first_position + tile_.tokens - 1) / piece * piece;
    const auto seen = seen_in(segment, 0, query_count_);
    for (int offset = seen.first / piece * piece; offset < seen.end; offset += piece) {
      // The CPU cannot guess where the next blocks lie, so a later piece is prefetched while this one is read.
      const int position = segment * segment_positions + offset;
      const auto now = piece_at<T>(position);
      const auto later = piece_at<T>(std::min(position + std::max(piece, prefetch_positions), last_piece));
      widen<4>(now.keys, later.keys, block_size, size, {keys_.data + offset, keys_.stride, piece}, now.scales, nullptr);
      widen<2>(now.values, later.values, size, std::min(piece, seen.end - offset),
               {values_[offset], values_.stride, size}, nullptr,
               now.scales == nullptr ? nullptr : now.scales + block_size);
    }
  }

  template <class T>
  kv_piece<T> piece_at(int position) const {
    const auto& kv = task_.kv;
    const block_id block = tile_.blocks[position / kv.block_size];
    const int slot = position % kv.block_size;
    return {kv.keys<T>(block, kv_head_) + slot, kv.values<T>(block, kv_head_) + slot * head_size_,
            sizeof(T) == 1 ? kv.scales(block, kv_head_) + slot : nullptr};
  }

  /// `to.columns` is a multiple of `Unit`. In int8, either the columns or the rows have scales.
  template <int Unit, class T>
  static HWY_INLINE void widen(const T* from, const T* later, std::ptrdiff_t stride, int rows, float_rows to,
                               const float* column_scales, const float* row_scales) {
    const auto copy = [=](auto tag) HWY_ATTR {
      for (int row = 0; row < rows; ++row) {
        for (std::ptrdiff_t i = 0; i < to.columns; i += hn::MaxLanes(tag)) {
          hwy::Prefetch(later + row * stride + i);
          auto wide = load_as_floats(tag, from + row * stride + i);
          if (sizeof(T) == 1)
            wide = hn::Mul(wide,
                           row_scales != nullptr ? hn::Set(tag, row_scales[row]) : hn::LoadU(tag, column_scales + i));
          hn::StoreU(wide, tag, to[row] + i);
        }
      }
    };
    if (to.columns % lanes == 0)
      copy(floats);
    else
      copy(hn::CappedTag<float, Unit>{});
  }

  /// False, with nothing computed, if none of the queries sees any of the segment.
  bool compute_parts(int segment, int first_query, int count, float_rows parts) {
    const auto seen = seen_in(segment, first_query, count);
    if (seen.first >= seen.end)
      return false;
    const position_range scored{seen.first / panel_width * panel_width, round_up(seen.end, panel_width)};
    multiply<float>(count, {queries_[first_query], queries_.stride},
                    {keys_.data + scored.first, keys_.stride, panel_width}, (scored.end - scored.first) / panel_width,
                    head_size_, {scores_.data + scored.first, scores_.stride});
    for (int i = 0; i < count; ++i)
      highest_score(parts[i]) = mask_scores(scores_[i], scored, seen_in(segment, first_query + i, 1));
    for (int i = 0; i < count; ++i)
      total_weight(parts[i]) = weigh_scores(scores_[i], scored, highest_score(parts[i]));
    multiply<float>(count, {scores_.data + seen.first, scores_.stride},
                    {values_[seen.first], values_.stride, panel_width}, divide_up(value_size_, panel_width),
                    seen.end - seen.first, parts);
    return true;
  }

  /// Replaces the scores that a query does not see, which may be anything, and returns the highest of the rest.
  static HWY_INLINE float mask_scores(float* scores, position_range scored, position_range seen) {
    const vec hidden = hn::Set(floats, -std::numeric_limits<float>::infinity());
    vec highest = hidden;
    for (int i = scored.first; i < scored.end; i += lanes) {
      vec score = hn::LoadU(floats, scores + i);
      if (i < seen.first || i + lanes > seen.end) {
        score = hn::IfThenElse(hn::AndNot(first_lanes(seen.first - i), first_lanes(seen.end - i)), score, hidden);
        hn::StoreU(score, floats, scores + i);
      }
      highest = hn::Max(highest, score);
    }
    return max_of(highest);
  }

  /// Turns scores into weights and returns their total. Hidden positions add exact zeros, and so change nothing.
  static HWY_INLINE float weigh_scores(float* scores, position_range scored, float highest) {
    vec total = hn::Zero(floats);
    for (int i = scored.first; i < scored.end; i += lanes) {
      const vec weight = quick_exp(hn::Sub(hn::LoadU(floats, scores + i), hn::Set(floats, highest)));
      hn::StoreU(weight, floats, scores + i);
      total = hn::Add(total, weight);
    }
    return sum_of(total);
  }

  void merge(float* part, float* merged) const {
    if (total_weight(part) == 0)
      return;
    if (total_weight(merged) == 0) {
      std::copy_n(part, sizes_.part, merged);
      return;
    }
    // The side with the lower highest score is scaled down to the other's.
    const bool part_leads = highest_score(part) > highest_score(merged);
    float* const leading = part_leads ? part : merged;
    float* const trailing = part_leads ? merged : part;
    const vec scale = quick_exp(hn::Set(floats, highest_score(trailing) - highest_score(leading)));
    for (int i = 0; i < value_size_; i += lanes)
      hn::StoreU(hn::MulAdd(hn::LoadU(floats, trailing + i), scale, hn::LoadU(floats, leading + i)), floats,
                 merged + i);
    total_weight(merged) = total_weight(trailing) * hn::GetLane(scale) + total_weight(leading);
    highest_score(merged) = highest_score(leading);
  }

  void write_outputs() {
    for (int query = 0; query < query_count_; ++query) {
      const float* from = merged_[query];
      float* to = head_in(task_.out, tile_.first_output_row, query, value_size_);
      const float scale = 1 / total_weight(merged_[query]);
      for_each_vector(value_size_, [&](auto tag, int i) HWY_ATTR {
        hn::StoreU(hn::Mul(hn::LoadU(tag, from + i), hn::Set(tag, scale)), tag, to + i);
      });
    }
  }

  const attention_task& task_;
  const token_tile& tile_;
  int kv_head_;
  attention_sizes sizes_;
  int head_size_;
  int value_size_;
  int query_count_;
  float_rows keys_;     // [element][position]
  float_rows values_;   // [position][element]
  float_rows queries_;  // [token * group + head][element]
  float_rows merged_;   // A part for each query.
  float_rows scores_;   // [register row][position]
  float_rows parts_;    // A part for each register row.
};

/// Gives each segment a task of its own, for when single tokens have too few heads to keep the threads busy. False if
/// the tiles do not suit that.
inline bool attend_by_segment(thread_pool& pool, const attention_task& task) {
  const int kv_heads = task.kv.shape.kv_heads;
  const int units = static_cast<int>(task.tiles.size()) * kv_heads;
  if (pool.threads() == 1 || units >= 4 * pool.threads())
    return false;
  int most_segments = 0;
  for (const auto& tile : task.tiles) {
    if (tile.tokens > 1)
      return false;
    const auto segments = segments_of(tile, task.window);
    most_segments = std::max(most_segments, segments.end - segments.first);
  }
  const attention_sizes sizes{task.kv.shape};
  const float_rows parts{task.shared_scratch.data(), std::ptrdiff_t{sizes.group} * sizes.part};
  if (most_segments == 1 || parts.stride * units * most_segments > std::ssize(task.shared_scratch))
    return false;

  pool.run(units * most_segments, [&](int index, int thread) HWY_ATTR {
    const int unit = index / most_segments;
    const auto& tile = task.tiles[unit / kv_heads];
    const auto segments = segments_of(tile, task.window);
    if (const int segment = segments.first + index % most_segments; segment < segments.end)
      head_attention{task, tile, unit % kv_heads, thread}.compute_segment(segment, {parts[index], sizes.part});
  });
  pool.run(static_cast<int>(task.tiles.size()), [&](int index, int thread) HWY_ATTR {
    const auto& tile = task.tiles[index];
    const auto segments = segments_of(tile, task.window);
    for (int head = 0; head < kv_heads; ++head) {
      const std::ptrdiff_t unit = index * kv_heads + head;
      head_attention{task, tile, head, thread}.merge_segments(segments.end - segments.first,
                                                              {parts[unit * most_segments], sizes.part});
    }
  });
  return true;
}

inline void attend(thread_pool& pool, const attention_task& task) {
  if (attend_by_segment(pool, task))
    return;
  const int tiles = static_cast<int>(task.tiles.size());
  pool.run(tiles * task.kv.shape.kv_heads, [&](int index, int thread) HWY_ATTR {
    head_attention{task, task.tiles[index % tiles], index / tiles, thread}.compute_whole();
  });
}

}  // namespace dynamo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
