// The choice of experts, and the bookkeeping around their products.
#include "kernels/cuda/device/common.cuh"

namespace dynamo::cuda {
namespace {

constexpr int combine_threads = 256;

__device__ float nan_last(float value) {
  return std::isnan(value) ? -INFINITY : value;
}

/// The highest key below `bound`, over a warp.
template <class Key>
__device__ std::uint64_t next_in_rank(int count, std::uint64_t bound, Key key_of) {
  std::uint64_t best = 0;
  for (int index = lane_index(); index < count; index += warp_lanes)
    if (const std::uint64_t key = key_of(index); key < bound)
      best = greater(best, key);
  return join_lanes(best, maximizing{});
}

/// A warp for each row.
__global__ void route_kernel(route_work work) {
  const auto row = static_cast<int>(blockIdx.x);
  const int lane = lane_index();
  const auto& rule = work.rule;
  chosen_expert* chosen = work.chosen + std::size_t(row) * rule.active;
  if (work.padding != nullptr && work.padding[row].slot < 0) {
    if (lane < rule.active)
      chosen[lane] = {-1, 0};
    return;
  }
  auto* scores = reinterpret_cast<float*>(shared_memory());
  float* ranks = scores + rule.experts;
  float* group_ranks = ranks + rule.experts;

  float highest = -INFINITY;
  for (int expert = lane; expert < rule.experts; expert += warp_lanes)
    highest = greater(highest, load(work.logits, row, expert));
  highest = join_lanes(highest, maximizing{});
  float total = 0;
  for (int expert = lane; expert < rule.experts; expert += warp_lanes) {
    const float logit = load(work.logits, row, expert);
    total += scores[expert] = rule.sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - highest);
  }
  total = rule.sigmoid ? 1 : join_lanes(total, summing{});
  for (int expert = lane; expert < rule.experts; expert += warp_lanes) {
    scores[expert] /= total;
    ranks[expert] = nan_last(scores[expert] + (work.bias == nullptr ? 0 : work.bias[expert]));
  }
  sync_warp();

  const int size = rule.experts / rule.groups;
  const bool leaves_groups_out = rule.active_groups < rule.groups;
  for (int group = lane; leaves_groups_out && group < rule.groups; group += warp_lanes) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int expert = group * size; expert < (group + 1) * size; ++expert) {
      second = greater(second, lesser(best, ranks[expert]));
      best = greater(best, ranks[expert]);
    }
    group_ranks[group] = nan_last(best + (size > 1 ? second : 0));
  }
  sync_warp();
  const auto group_key = [&](int group) { return rank_key(group_ranks[group], group); };
  std::uint64_t last_group = ~std::uint64_t{0};
  for (int place = 0; leaves_groups_out && place < rule.active_groups; ++place)
    last_group = next_in_rank(rule.groups, last_group, group_key);

  std::uint64_t bound = ~std::uint64_t{0};
  chosen_expert own;
  for (int place = 0; place < rule.active; ++place) {
    bound = next_in_rank(rule.experts, bound, [&](int expert) {
      return leaves_groups_out && group_key(expert / size) < last_group ? 0 : rank_key(ranks[expert], expert);
    });
    if (place == lane)
      own = {index_of_key(bound), scores[index_of_key(bound)]};
  }
  const float chosen_total = join_lanes(own.weight, summing{}) + 1e-20F;
  if (lane < rule.active)
    chosen[lane] = {own.index, own.weight / (rule.normalized ? chosen_total : 1) * rule.scale};
}

/// One block. The order within an expert is left to chance, since no row's result depends on its place.
__global__ void __launch_bounds__(1024) sort_kernel(sort_work work) {
  auto* counts = reinterpret_cast<int*>(shared_memory());
  int* starts = counts + work.experts;
  for (int expert = thread_index(); expert < work.experts; expert += thread_count())
    counts[expert] = 0;
  for (int tile = thread_index(); tile < work.tile_count; tile += thread_count())
    work.tiles[tile] = {};
  sync_block();
  for (int choice = thread_index(); choice < work.choices; choice += thread_count()) {
    const int expert = work.chosen[choice].index - work.first_expert;
    work.places[choice] = expert >= 0 && expert < work.experts ? add_atomically(&counts[expert], 1) : -1;
  }
  sync_block();
  for (int expert = thread_index(); expert < work.experts; expert += thread_count()) {
    int start = 0;
    int tile = 0;
    for (int earlier = 0; earlier < expert; ++earlier) {
      start += counts[earlier];
      tile += work.tile_rows == short_tile_rows ? divide_up(counts[earlier], short_tile_rows)
                                                : divide_up(counts[earlier], tall_tile_rows);
    }
    starts[expert] = start;
    for (int row = 0; row < counts[expert]; row += work.tile_rows)
      work.tiles[tile++] = {expert, start + row, lesser(counts[expert] - row, work.tile_rows)};
  }
  sync_block();
  for (int choice = thread_index(); choice < work.choices; choice += thread_count()) {
    if (work.places[choice] < 0)
      continue;
    work.places[choice] += starts[work.chosen[choice].index - work.first_expert];
    work.rows_at_places[work.places[choice]] = choice / work.active;
  }
}

__global__ void combine_kernel(combine_work work) {
  const auto row = static_cast<int>(blockIdx.x);
  const int column = 4 * (static_cast<int>(blockIdx.y) * combine_threads + thread_index());
  if (column >= work.out.columns)
    return;
  four_floats sum{};
  for (int choice = row * work.active; choice < (row + 1) * work.active; ++choice) {
    if (work.places[choice] < 0)
      continue;
    const auto output = load_four(work.outputs, work.places[choice], column);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sum.at[i] += work.chosen[choice].weight * output.at[i];
  }
  store_four(work.out, row, column, sum);
}

}  // namespace

void route(launch_queue& queue, int rows, const route_work& work) {
  static_assert(max_active_experts <= warp_lanes);
  launch(queue, route_kernel, dim3(rows), warp_lanes, (2 * work.rule.experts + work.rule.groups) * sizeof(float), work);
}

void sort_choices(launch_queue& queue, const sort_work& work) {
  const int items = work.choices > work.experts ? work.choices : work.experts;
  launch(queue, sort_kernel, dim3(1), threads_for(items, 1024), 2 * work.experts * sizeof(int), work);
}

void combine_experts(launch_queue& queue, int rows, const combine_work& work) {
  const int fours = divide_up(work.out.columns, 4);
  launch(queue, combine_kernel, dim3(rows, divide_up(fours, combine_threads)), threads_for(fours, combine_threads), 0,
         work);
}

}  // namespace dynamo::cuda
