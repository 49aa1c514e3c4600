#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "media/image.hpp"
#include "media/preprocessing/resample.hpp"

namespace dynamo::media {

/// Every step from a file to its patches, in terms that no family of models owns.
struct image_recipe {
  image_size source;  ///< Of the file, once it is upright.
  std::uint32_t background = 0;

  /// The image is resampled to the one size and then to the other.
  image_size resized;
  image_size canvas;
  int filter = 0;  ///< A `resample_filter`.

  /// If not 0, the canvas is cut into squares of this side, and followed by the whole of it shrunk to one more.
  int tile = 0;

  int patch = 0;   ///< Its side. Pixels beyond a grid's last whole patch are left out.
  int merge = 1;   ///< Patches come in squares of this side.
  int frames = 1;  ///< How often a patch has each of its channels.

  /// A byte becomes (byte * rescale - mean) / deviation.
  double rescale = 1;
  std::array<float, 3> mean{0, 0, 0};
  std::array<float, 3> deviation{1, 1, 1};
};

/// Both refuse a recipe that cannot be followed, or only with too much memory. Errors are as `decode_image`'s.
absl::StatusOr<std::string> write_recipe(const image_recipe& recipe);
absl::StatusOr<image_recipe> read_recipe(std::string_view text);

}  // namespace dynamo::media
