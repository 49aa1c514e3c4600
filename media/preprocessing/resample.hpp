#pragma once

#include "media/image.hpp"

namespace dynamo::media {

/// Numbered as in Pillow, and so in a processor's `resample`.
enum class resample_filter { lanczos = 1, bilinear = 2, bicubic = 3 };

/// Gives the same bytes as Pillow 13's `Image.resize`, by way of an image no larger than the larger of the two.
rgb_image resample(const rgb_image& image, image_size size, resample_filter filter);

}  // namespace dynamo::media
