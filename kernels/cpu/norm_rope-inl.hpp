// Included once for each instruction set.
#if defined(DYNAMO_NORM_ROPE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DYNAMO_NORM_ROPE_INL
#undef DYNAMO_NORM_ROPE_INL
#else
#define DYNAMO_NORM_ROPE_INL
#endif

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/cpu/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dynamo::cpu::HWY_NAMESPACE {

inline void layer_norm(const float* in, int count, norm_weights norm, float* out) {
  vec total = hn::Zero(floats);
  for (int i = 0; i < count; i += lanes)
    total = hn::Add(total, load_first(in + i, count - i));
  const float mean = sum_of(total) / static_cast<float>(count);
  vec squares = hn::Zero(floats);
  for (int i = 0; i < count; i += lanes) {
    const vec x = hn::IfThenElseZero(first_lanes(count - i), hn::Sub(hn::LoadU(floats, in + i), hn::Set(floats, mean)));
    squares = hn::MulAdd(x, x, squares);
  }
  const float factor = 1 / std::sqrt(sum_of(squares) / static_cast<float>(count) + norm.epsilon);
  for_each_vector(count, [&](auto tag, int i) HWY_ATTR {
    const auto unit = hn::Mul(hn::Sub(hn::LoadU(tag, in + i), hn::Set(tag, mean)), hn::Set(tag, factor));
    hn::StoreU(hn::MulAdd(unit, hn::LoadU(tag, norm.scale + i), hn::LoadU(tag, norm.shift + i)), tag, out + i);
  });
}

inline void normalize(float* in, const float* addend, int count, norm_weights norm, float* out) {
  if (addend != nullptr) {
    for_each_vector(count, [&](auto tag, int i) HWY_ATTR {
      hn::StoreU(hn::Add(hn::LoadU(tag, in + i), hn::LoadU(tag, addend + i)), tag, in + i);
    });
  }
  if (norm.shift != nullptr)
    return layer_norm(in, count, norm, out);
  vec squares = hn::Zero(floats);
  for (int i = 0; i < count; i += lanes) {
    const vec x = hn::IfThenElseZero(first_lanes(count - i), hn::LoadU(floats, in + i));
    squares = hn::MulAdd(x, x, squares);
  }
  const float factor = 1 / std::sqrt(sum_of(squares) / static_cast<float>(count) + norm.epsilon);
  for_each_vector(count, [&](auto tag, int i) HWY_ATTR {
    const auto unit = hn::Mul(hn::LoadU(tag, in + i), hn::Set(tag, factor));
    hn::StoreU(hn::Mul(unit, hn::LoadU(tag, norm.scale + i)), tag, out + i);
  });
}

inline void add_scaled(const float* addend, float factor, int count, float* sum) {
  for_each_vector(count, [&](auto tag, int i) HWY_ATTR {
    hn::StoreU(hn::MulAdd(hn::LoadU(tag, addend + i), hn::Set(tag, factor), hn::LoadU(tag, sum + i)), tag, sum + i);
  });
}

HWY_INLINE void rotate_head(float* head, int size, const float* turns, norm_weights norm) {
  if (norm.scale != nullptr)
    normalize(head, nullptr, size, norm, head);
  const int pairs = size / 2;
  for_each_vector(pairs, [&](auto tag, int i) HWY_ATTR {
    const auto x = hn::LoadU(tag, head + i);
    const auto y = hn::LoadU(tag, head + pairs + i);
    const auto cosine = hn::LoadU(tag, turns + i);
    const auto sine = hn::LoadU(tag, turns + pairs + i);
    hn::StoreU(hn::NegMulAdd(y, sine, hn::Mul(x, cosine)), tag, head + i);
    hn::StoreU(hn::MulAdd(x, sine, hn::Mul(y, cosine)), tag, head + pairs + i);
  });
}

inline void rotate_heads(float* first, int heads, int size, const float* turns) {
  for (int head = 0; head < heads; ++head)
    rotate_head(first + head * size, size, turns, {});
}

/// Stores finite values only: attention gives a later token a weight of 0, which hides any of those and nothing else.
template <class Tag, class T>
HWY_INLINE void store_finite(hn::Vec<Tag> v, Tag tag, T* to) {
  const float largest = std::is_same_v<T, float> ? std::numeric_limits<float>::max() : largest_f16;
  v = hn::Min(hn::Max(hn::IfThenElseZero(hn::Eq(v, v), v), hn::Set(tag, -largest)), hn::Set(tag, largest));
  if constexpr (std::is_same_v<T, float>) {
    hn::StoreU(v, tag, to);
  } else {
    if constexpr (HWY_TARGET != HWY_AVX3 && HWY_TARGET != HWY_AVX2 && HWY_TARGET != HWY_NEON) {
      // Without an instruction for it, Highway truncates. Adding half of the last place first makes that round.
      const hn::RebindToUnsigned<Tag> words;
      v = hn::BitCast(tag, hn::Add(hn::BitCast(words, v), hn::Set(words, 0x1000U)));
    }
    const hn::Rebind<T, Tag> halves;
    hn::StoreU(hn::DemoteTo(halves, v), halves, to);
  }
}

template <class T>
void store_token(const float* keys, const float* values, const kv_view& kv, block_id block, std::ptrdiff_t slot) {
  const int size = kv.shape.head_size;
  const std::ptrdiff_t block_size = kv.block_size;
  for (int head = 0; head < kv.shape.kv_heads; ++head, keys += size, values += size) {
    T* const key_column = kv.keys<T>(block, head) + slot;
    T* const value_row = kv.values<T>(block, head) + slot * size;
    for_each_vector(size, [&](auto tag, int i) HWY_ATTR {
      store_finite(hn::LoadU(tag, values + i), tag, value_row + i);
      std::array<T, hn::MaxLanes(decltype(tag){})> narrowed;
      store_finite(hn::LoadU(tag, keys + i), tag, narrowed.data());
      // As bytes: on Arm, Highway has stored f16 as integers.
      for (std::size_t lane = 0; lane < narrowed.size(); ++lane)
        std::memcpy(key_column + (i + lane) * block_size, &narrowed[lane], sizeof(T));
    });
  }
}

/// Returns the scale.
inline float store_as_int8(const float* from, int size, std::int8_t* to, std::ptrdiff_t step) {
  const auto finite = [&](int i) HWY_ATTR {
    const vec x = load_first(from + i, size - i);
    return hn::Min(hn::Max(hn::IfThenElseZero(hn::Eq(x, x), x), hn::Set(floats, -largest_f16)),
                   hn::Set(floats, largest_f16));
  };
  vec most = hn::Zero(floats);
  for (int i = 0; i < size; i += lanes)
    most = hn::Max(most, hn::Abs(finite(i)));
  const float largest = max_of(most);
  for (int i = 0; i < size; i += lanes) {
    std::array<std::int32_t, lanes> rounded;
    hn::StoreU(hn::NearestInt(hn::Mul(finite(i), hn::Set(floats, int8_factor(largest)))),
               hn::RebindToSigned<float_tag>{}, rounded.data());
    for (int lane = 0; lane < std::min(lanes, size - i); ++lane)
      to[(i + lane) * step] = static_cast<std::int8_t>(rounded[lane]);
  }
  return largest / 127;
}

template <>
inline void store_token<std::int8_t>(const float* keys, const float* values, const kv_view& kv, block_id block,
                                     std::ptrdiff_t slot) {
  const int size = kv.shape.head_size;
  for (int head = 0; head < kv.shape.kv_heads; ++head, keys += size, values += size) {
    float* const scales = kv.scales(block, head) + slot;
    scales[0] = store_as_int8(keys, size, kv.keys<std::int8_t>(block, head) + slot, kv.block_size);
    scales[kv.block_size] = store_as_int8(values, size, kv.values<std::int8_t>(block, head) + slot * size, 1);
  }
}

inline void rotate_and_store(const token_tile& tile, float_rows qkv, const rotation& rotary, const kv_view& kv) {
  const int heads = kv.shape.heads;
  const int kv_heads = kv.shape.kv_heads;
  const int size = kv.shape.head_size;
  for (int token = 0; token < tile.tokens; ++token) {
    const int row = tile.first_row + token;
    const float_rows row_heads{qkv[row], size};
    for (int head = 0; head < heads + kv_heads; ++head)
      rotate_head(row_heads[head], size, rotary.turns[row], head < heads ? rotary.query_norm : rotary.key_norm);

    const int position = tile.first_position + token;
    const auto store = kv.type == dtype::f16    ? store_token<hwy::float16_t>
                       : kv.type == dtype::int8 ? store_token<std::int8_t>
                                                : store_token<float>;
    store(row_heads[heads], row_heads[heads + kv_heads], kv, tile.blocks[position / kv.block_size],
          position % kv.block_size);
  }
}

/// Leaves the pairs' first elements, and then their second.
HWY_INLINE void rotate_into(const float* from, int size, const float* turns, bool interleaved, float* to) {
  for (int i = 0; i < size; ++i)
    to[interleaved ? i / 2 + i % 2 * (size / 2) : i] = from[i];
  rotate_head(to, size, turns, {});
}

template <class T>
void store_latent(const float* latent, const float* rotated, const kv_view& kv, block_id block, std::ptrdiff_t slot) {
  const int size = kv.shape.latent_size;
  T* const to = kv.keys<T>(block, 0) + slot * kv.shape.head_size;
  for_each_vector(size, [&](auto tag, int i) HWY_ATTR { store_finite(hn::LoadU(tag, latent + i), tag, to + i); });
  for_each_vector(kv.shape.head_size - size,
                  [&](auto tag, int i) HWY_ATTR { store_finite(hn::LoadU(tag, rotated + i), tag, to + size + i); });
}

inline void rotate_and_store_latent(const token_tile& tile, const latent_rows& rows, const rotation& rotary,
                                    const kv_view& kv) {
  const int latent_size = kv.shape.latent_size;
  const int turned = kv.shape.head_size - latent_size;
  const int query_size = rows.queries.columns / kv.shape.heads;
  for (int token = 0; token < tile.tokens; ++token) {
    const int row = tile.first_row + token;
    const int position = tile.first_position + token;
    const float_rows targets{rows.absorbed[row] + latent_size, kv.shape.head_size};
    // The key is turned where the first query is about to go.
    normalize(rows.latent[row], nullptr, latent_size, rotary.key_norm, rows.latent[row]);
    rotate_into(rows.latent[row] + latent_size, turned, rotary.turns[row], rotary.interleaved, targets[0]);
    const auto store = kv.type == dtype::f16 ? store_latent<hwy::float16_t> : store_latent<float>;
    store(rows.latent[row], targets[0], kv, tile.blocks[position / kv.block_size], position % kv.block_size);
    for (int head = 0; head < kv.shape.heads; ++head)
      rotate_into(rows.queries[row] + (head + 1) * query_size - turned, turned, rotary.turns[row], rotary.interleaved,
                  targets[head]);
  }
}

}  // namespace dynamo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
