#include "engine/model/patch_batch.hpp"

#include <algorithm>

namespace dynamo {
namespace {

/// Where a row or a column of a grid falls among the learnt positions: between two of them.
struct place {
  int before = 0;
  int after = 0;
  float share_after = 0;
};

/// The learnt positions are stretched so that their corners are the grid's. A tile gets them as they are.
place stretched(int index, int count, int side) {
  const float exact = static_cast<float>(index * (side - 1)) / static_cast<float>(std::max(count - 1, 1));
  const auto before = static_cast<int>(exact);
  return {before, std::min(before + 1, side - 1), exact - static_cast<float>(before)};
}

row_blend blend_at(const vision_config& config, media::patch_grid grid, int y, int x) {
  const int side = config.position_side;
  const auto row = stretched(y, grid.height, side);
  const auto column = stretched(x, grid.width, side);
  const float down = row.share_after;
  const float right = column.share_after;
  return {{row.before * side + column.before, row.before * side + column.after, row.after * side + column.before,
           row.after * side + column.after},
          {(1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right}};
}

}  // namespace

absl::Status check_grid(const vision_config& config, media::patch_grid grid) {
  const int side = config.position_side;
  if (config.is_tiled() && (grid.height != side || grid.width != side))
    return invalid("has tiles of {}x{} patches, but the model takes {}x{}", grid.width, grid.height, side, side);
  if (grid.height < 1 || grid.width < 1 || grid.height % config.merge_side != 0 || grid.width % config.merge_side != 0)
    return invalid("has {}x{} patches, but the model merges them in squares of {}", grid.width, grid.height,
                   config.merge_side);
  return absl::OkStatus();
}

void patch_batch::add(const vision_config& config, media::patch_grid grid, std::span<const float> values) {
  const int count = grid.height * grid.width;
  const std::size_t size = config.patch_values();
  DYNAMO_ASSERT(values.size() == count * size);
  const int side = config.merge_side;
  grids_.push_back(count);
  for (int patch = 0; patch < count; ++patch) {
    const int token = patch / config.patches_per_token();
    const int y = token / (grid.width / side) * side + patch / side % side;
    const int x = token % (grid.width / side) * side + patch % side;
    const auto own = values.subspan((config.is_tiled() ? y * grid.width + x : patch) * size, size);
    values_.insert(values_.end(), own.begin(), own.end());
    heights_.push_back(y);
    widths_.push_back(x);
    blends_.push_back(blend_at(config, grid, y, x));
  }
}

void patch_batch::clear() {
  [](auto&... arrays) { (arrays.clear(), ...); }(values_, grids_, heights_, widths_, blends_);
}

}  // namespace dynamo
