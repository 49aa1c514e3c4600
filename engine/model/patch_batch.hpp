#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/model/vision_config.hpp"
#include "kernels/step.hpp"
#include "media/processor.hpp"

namespace dynamo {

/// Why a tower cannot take a grid of this shape. It reads on from "the image".
absl::Status check_grid(const vision_config& config, media::patch_grid grid);

/// Grids of patches as a step of a tower wants them. Attention does not care for their order, so those of each token
/// are put together here, and then both families merge them in the same way.
class patch_batch {
public:
  /// `values` are as `media::image_patches` has them, for a grid that passes `check_grid`.
  void add(const vision_config& config, media::patch_grid grid, std::span<const float> values);

  /// Keeps the memory.
  void clear();

  int patches() const { return static_cast<int>(blends_.size()); }
  std::span<const float> values() const { return values_; }
  patch_inputs inputs(const vision_config& config) const {
    return {grids_, heights_, widths_, blends_, config.patches_per_token()};
  }

private:
  std::vector<float> values_;
  std::vector<std::int32_t> grids_;
  std::vector<std::int32_t> heights_;
  std::vector<std::int32_t> widths_;
  std::vector<row_blend> blends_;
};

}  // namespace dynamo
