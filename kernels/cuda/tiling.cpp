#include "kernels/cuda/tiling.hpp"

#include <algorithm>

#include "base/index_range.hpp"

namespace dynamo::cuda {

tile_sizes tile_sizes::of(const attention_shape& shape, int multiprocessors) {
  // Shared memory decides how many blocks fit a multiprocessor of Hopper.
  const auto size = [&](int queries, int blocks) {
    return tile_size{queries, divide_up(2 * multiprocessors * (shape.latent_size > 0 ? 2 : blocks), shape.kv_heads)};
  };
  const int wide = std::max(wide_tile_queries(shape, /*is_full=*/false), narrow_tile_queries);
  return {shape.heads / shape.kv_heads, size(narrow_tile_queries, 6), size(wide, 3)};
}

void add_tiles(std::vector<query_tile>& to, query_tile run, int rows, int sharing, const tile_size& size) {
  for (; run.first_query < rows * sharing; run.first_query += size.queries) {
    run.queries = std::min(rows * sharing - run.first_query, size.queries);
    to.push_back(run);
  }
}

bool split_tiles(std::vector<query_tile>& tiles, int sharing, const tile_size& size) {
  const auto seen_by = [&](const query_tile& tile) {
    return tile.seen_by_all > 0 ? tile.seen_by_all
                                : tile.first_position + (tile.first_query + tile.queries - 1) / sharing + 1;
  };
  std::int64_t total = 0;
  for (const auto& tile : tiles)
    total += seen_by(tile);
  const auto even = static_cast<int>(std::min<std::int64_t>(total / size.enough + 1, 1 << 30));
  const int share = round_up(std::max(even, 2 * split_positions), split_positions);
  int parts = 0;
  for (std::size_t index = 0, whole = tiles.size(); index < whole; ++index) {
    auto tile = tiles[index];
    tile.splits = std::min(divide_up(seen_by(tile), share), most_splits);
    if (tile.splits == 1)
      continue;
    tile.first_part = parts;
    parts += tile.splits;
    tiles[index] = tile;
    while (++tile.split < tile.splits)
      tiles.push_back(tile);
  }
  return parts > 0;
}

}  // namespace dynamo::cuda
