// Attention on tensor cores, over f16 KV. The heads that share a KV head are rows of one product, so a stream's KV is
// read once. Each 16 queries have a team of warps, and all the teams of a block share a run of keys and values in
// shared memory, while the next run is on its way. Softmax is taken on the fly (Milakov and Gimelshein, 2018; Dao,
// 2023).
//
// A team is one warp, but a latent head is too wide for one warp's registers. There, each of four warps has a quarter
// of the elements: they add up their parts of the scores, and each goes on with its own values.
#include "kernels/cuda/device/attention.cuh"

namespace dynamo::cuda {
namespace {

constexpr int team_queries = narrow_tile_queries;
constexpr int latent_keys = 576;
constexpr int latent_values = 512;

/// Heads of up to `Keys` elements, `Run` positions at a time.
template <int Keys, int Run>
class attention_team {
public:
  static constexpr bool is_latent = Keys == latent_keys;
  static constexpr int warps = is_latent ? 4 : 1;
  static constexpr int most_threads = (is_latent ? 2 : 4) * warps * warp_lanes;

  static constexpr std::size_t shared_bytes(int teams) {
    return 2 * stage_bytes + (is_latent ? teams * warps * run_eighths * warp_lanes * sizeof(four_floats) : 0);
  }

  __device__ attention_team(const attention_work& work, const tile_geometry& tile)
      : work_{work}, tile_{tile}, positions_{tile.positions()} {}

  __device__ void run() {
    if (positions_.count > 0) {
      look_up(0);
      fetch(0);
      load_queries();
    }
    for (int run = 0; run * Run < positions_.count; ++run) {
      await_copies<0>();
      sync_block();
      if ((run + 1) * Run < positions_.count)
        fetch(run + 1);
      if (is_latent || first_query() < tile_.queries())
        attend(run);
    }
    write();
  }

private:
  static constexpr int key_steps = Keys / warps / 16;
  static constexpr int value_steps = (is_latent ? latent_values : Keys) / warps / 16;
  static constexpr int run_eighths = Run / 8;
  static constexpr int pitch = 2 * Keys + 16;  // The odd chunk puts eight rows into different banks.
  static constexpr int stage_bytes = (is_latent ? 1 : 2) * Run * pitch;

  static __device__ int first_query() { return warp_index() / warps * team_queries; }
  static __device__ int first_key_element() { return warp_index() % warps * key_steps * 16; }
  static __device__ int first_value_element() { return warp_index() % warps * value_steps * 16; }

  /// A lane holds parts of two queries: half 0 and half 1.
  static __device__ int query_in(int half) { return first_query() + 8 * half + lane_index() / 4; }

  static __device__ std::byte* keys_of(int run) { return shared_memory() + run % 2 * stage_bytes; }
  static __device__ std::byte* values_of(int run) { return keys_of(run) + (is_latent ? 0 : Run * pitch); }

  /// A run ahead, so that no copy waits for its address.
  __device__ void look_up(int run) {
#pragma unroll
    for (int i = 0; i < Run / warp_lanes; ++i)
      if (const int place = run * Run + i * warp_lanes + lane_index(); place < positions_.count)
        blocks_[i] = tile_.block_at(positions_.first + place);
  }

  /// What lies past the head or past the positions becomes zeros, since a slot may hold any bits.
  __device__ void fetch(int run) {
    constexpr int chunks = Keys / 8;
    const std::size_t to_values = (std::size_t{2} * work_.kv.shape.head_size) << work_.kv.block_shift;
#pragma unroll 4
    for (int index = thread_index(); index < Run * chunks; index += thread_count()) {
      const int place = run * Run + index / chunks;
      // The lanes of a warp are all in the same half of a run.
      const block_id block = from_lane(index / chunks < warp_lanes ? blocks_[0] : blocks_[Run / warp_lanes - 1],
                                       index / chunks % warp_lanes);
      const bool exists = place < positions_.count && index % chunks * 8 < work_.kv.shape.head_size;
      const std::byte* from =
          exists ? tile_.entry_in(block, positions_.first + place, false) + index % chunks * 16 : work_.kv.data;
      const int offset = index / chunks * pitch + index % chunks * 16;
      copy_later(keys_of(run) + offset, from, exists ? 16 : 0);
      if constexpr (!is_latent)
        copy_later(values_of(run) + offset, from + to_values, exists ? 16 : 0);
    }
    close_copies();
    look_up(run + 1);
  }

  __device__ void load_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = query_in(half) < tile_.queries();
      const auto query = tile_.query_of(exists ? query_in(half) : 0);
      sights_[half] = exists ? tile_.sight_of(query_in(half)).within(positions_) : index_range{};
#pragma unroll
      for (int eighth = 0; eighth < 2 * key_steps; ++eighth) {
        const int element = first_key_element() + 8 * eighth + lane_index() % 4 * 2;
        const std::uint32_t pair = exists && element < work_.kv.shape.head_size
                                       ? *reinterpret_cast<const std::uint32_t*>(query.at(0, element))
                                       : 0;
        queries_[eighth / 2][eighth % 2 * 2 + half] =
            f16_pair(clamped(first_of_bf16_pair(pair), largest_f16), clamped(second_of_bf16_pair(pair), largest_f16));
      }
    }
  }

  __device__ void attend(int run) {
    const int lane = lane_index();
    float scores[run_eighths][4] = {};
    const std::byte* keys =
        keys_of(run) + (lane % 8 + lane / 16 * 8) * pitch + (first_key_element() + lane / 8 % 2 * 8) * 2;
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      if (first_key_element() + 16 * step >= work_.kv.shape.head_size)
        break;
#pragma unroll
      for (int eighth = 0; eighth < run_eighths; eighth += 2) {
        std::uint32_t pairs[4];
        load_matrices<false>(pairs, keys + 8 * eighth * pitch + 32 * step);
        multiply_add<false>(scores[eighth], queries_[step], pairs[0], pairs[1]);
        multiply_add<false>(scores[eighth + 1], queries_[step], pairs[2], pairs[3]);
      }
    }
    if constexpr (is_latent)
      add_up(scores);
    weigh(scores, positions_.first + run * Run);

    const std::byte* values = values_of(run) + lane % 16 * pitch + (first_value_element() + lane / 16 * 8) * 2;
#pragma unroll
    for (int eighth = 0; eighth < run_eighths; eighth += 2) {
      const std::uint32_t weights[4] = {f16_pair(scores[eighth][0], scores[eighth][1]),
                                        f16_pair(scores[eighth][2], scores[eighth][3]),
                                        f16_pair(scores[eighth + 1][0], scores[eighth + 1][1]),
                                        f16_pair(scores[eighth + 1][2], scores[eighth + 1][3])};
#pragma unroll
      for (int step = 0; step < value_steps; ++step) {
        if (first_value_element() + 16 * step >= tile_.value_size())
          break;
        std::uint32_t pairs[4];
        load_matrices<true>(pairs, values + 8 * eighth * pitch + 32 * step);
        multiply_add<false>(sums_[2 * step], weights, pairs[0], pairs[1]);
        multiply_add<false>(sums_[2 * step + 1], weights, pairs[2], pairs[3]);
      }
    }
  }

  /// Over the warps of the team. The barrier before the next run keeps them from writing too soon.
  static __device__ void add_up(float (&scores)[run_eighths][4]) {
    const auto part_of = [](int warp, int eighth) {
      return reinterpret_cast<four_floats*>(shared_memory() + 2 * stage_bytes) +
             (warp * run_eighths + eighth) * warp_lanes + lane_index();
    };
#pragma unroll
    for (int eighth = 0; eighth < run_eighths; ++eighth)
      *part_of(warp_index(), eighth) = {{scores[eighth][0], scores[eighth][1], scores[eighth][2], scores[eighth][3]}};
    sync_block();
#pragma unroll
    for (int eighth = 0; eighth < run_eighths; ++eighth) {
#pragma unroll
      for (int warp = 0; warp < warps; ++warp) {
        const four_floats part = *part_of(warp_index() / warps * warps + warp, eighth);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          scores[eighth][i] = (warp == 0 ? 0 : scores[eighth][i]) + part.at[i];
      }
    }
  }

  /// Turns scores into weights, and brings the sums so far to the same origin.
  __device__ void weigh(float (&scores)[run_eighths][4], int first_position) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float higher = highest_[half];
#pragma unroll
      for (int index = 0; index < 2 * run_eighths; ++index) {
        const int position = first_position + index / 2 * 8 + lane_index() % 4 * 2 + index % 2;
        float& score = scores[index / 2][2 * half + index % 2];
        score = position >= sights_[half].first && position < sights_[half].end() ? score * (work_.scale * log2_e)
                                                                                  : -INFINITY;
        higher = fmaxf(higher, score);
      }
      higher = join_lanes<4>(higher, maximizing{});
      const float fading = quick_exp2(highest_[half] - origin_for(higher));
      highest_[half] = higher;
      totals_[half] *= fading;
#pragma unroll
      for (int index = 0; index < 2 * run_eighths; ++index) {
        float& score = scores[index / 2][2 * half + index % 2];
        totals_[half] += score = quick_exp2(score - origin_for(higher));
      }
#pragma unroll
      for (auto& sum : sums_) {
        sum[2 * half] *= fading;
        sum[2 * half + 1] *= fading;
      }
    }
  }

  __device__ void write() const {
    const int values = tile_.value_size();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = join_lanes<4>(totals_[half], summing{});
      if (query_in(half) >= tile_.queries())
        continue;
      const auto out = tile_.output_of(query_in(half));
      float* part = tile_.splits() == 1 ? nullptr : tile_.part_of(query_in(half), tile_.split());
      if (part != nullptr && first_value_element() == 0 && lane_index() % 4 == 0) {
        part[values] = highest_[half];
        part[values + 1] = total;
      }
      const float share = 1 / total;
#pragma unroll
      for (int eighth = 0; eighth < 2 * value_steps; ++eighth) {
        const int element = first_value_element() + 8 * eighth + lane_index() % 4 * 2;
        const float first = sums_[eighth][2 * half];
        const float second = sums_[eighth][2 * half + 1];
        if (element < values && part == nullptr) {
          *reinterpret_cast<std::uint32_t*>(out.at(0, element)) = bf16_pair(first * share, second * share);
        } else if (element < values && total > 0) {
          part[element] = first;
          part[element + 1] = second;
        }
      }
    }
  }

  const attention_work& work_;
  const tile_geometry& tile_;
  index_range positions_;
  index_range sights_[2];
  block_id blocks_[Run / warp_lanes] = {};  // Of the next run to fetch: a position for each lane.
  std::uint32_t queries_[key_steps][4] = {};
  float sums_[2 * value_steps][4] = {};
  float highest_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};  // Of this lane's positions.
};

template <int Keys, int Run>
__global__ void __launch_bounds__(attention_team<Keys, Run>::most_threads)
    tensor_attention_kernel(attention_work work) {
  // The last tiles of a prompt see the most, so they start first.
  const tile_geometry tile{work, static_cast<int>(gridDim.x - 1 - blockIdx.x)};
  if (tile.queries() > 0)
    attention_team<Keys, Run>{work, tile}.run();
}

template <int Keys, int Run>
void launch_attention(launch_queue& queue, int tiles, const attention_work& work) {
  using team = attention_team<Keys, Run>;
  const int teams = work.tile_queries / team_queries;
  launch(queue, tensor_attention_kernel<Keys, Run>, dim3(tiles, work.kv.shape.kv_heads),
         teams * team::warps * warp_lanes, team::shared_bytes(teams), work);
}

}  // namespace

int wide_tile_queries(const attention_shape& shape, bool is_full) {
  if (is_full || shape.head_size % 8 != 0 || shape.latent_size % 8 != 0)
    return 0;
  if (shape.latent_size > 0)
    return shape.head_size <= latent_keys && shape.latent_size <= latent_values ? 2 * team_queries : 0;
  return shape.head_size <= 128 ? 4 * team_queries : 0;
}

void attend_on_tensor_cores(launch_queue& queue, int tiles, const attention_work& work) {
  // Streams take shorter runs, so that more of their one-warp blocks fit a multiprocessor.
  const bool is_narrow = work.tile_queries == narrow_tile_queries;
  if (work.kv.shape.latent_size > 0)
    launch_attention<latent_keys, 32>(queue, tiles, work);
  else if (work.kv.shape.head_size <= 64)
    launch_attention<64, 64>(queue, tiles, work);
  else
    (is_narrow ? launch_attention<128, 32> : launch_attention<128, 64>)(queue, tiles, work);
}

}  // namespace dynamo::cuda
