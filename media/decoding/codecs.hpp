/// One decoder for each format, and what they share.
#pragma once

#include <cstdint>
#include <string_view>

#include "media/image.hpp"

namespace dynamo::media {

/// Of either side. Rows and resampling weights take room by the side, however few the pixels are.
inline constexpr int max_image_side = 65'535;

/// The views are into the file.
struct stored_image {
  rgb_image image;  ///< Not yet turned upright.
  std::string_view exif;
  std::string_view xmp;
};

absl::StatusOr<stored_image> decode_jpeg(std::string_view file, const decode_options& options);
absl::StatusOr<stored_image> decode_png(std::string_view file, const decode_options& options);
absl::StatusOr<stored_image> decode_webp(std::string_view file, const decode_options& options);

/// For what a header declares.
absl::Status check_declared_size(std::uint32_t width, std::uint32_t height, const decode_options& options);

/// Turns four bytes a pixel, of which the last is alpha, into three.
void blend_on_background(std::vector<std::uint8_t>& pixels, std::uint32_t background);

}  // namespace dynamo::media
