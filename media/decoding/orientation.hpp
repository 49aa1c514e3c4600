#pragma once

#include <string_view>

#include "media/image.hpp"

namespace dynamo::media {

/// From 1 to 8, as EXIF numbers them. XMP counts only if EXIF is silent, and what cannot be read counts as 1.
int read_orientation(std::string_view exif, std::string_view xmp);

rgb_image turn_upright(rgb_image stored, int orientation);

}  // namespace dynamo::media
