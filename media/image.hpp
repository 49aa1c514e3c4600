#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo::media {

struct image_size {
  int width = 0;
  int height = 0;

  friend bool operator==(const image_size&, const image_size&) = default;
};

struct rgb_image {
  image_size size;
  std::vector<std::uint8_t> pixels;  ///< Red, green and blue, row by row from the top.
};

struct decode_options {
  std::uint64_t max_pixels = 64'000'000;  ///< Checked against the header, before any room is taken for them.
  std::uint32_t background = 0xFFFFFF;    ///< Behind what is transparent.
};

/// A JPEG, PNG or WebP file, turned upright as its EXIF data says. Errors are kInvalidArgument, and read on from
/// "the image", as in "is a truncated PNG file".
absl::StatusOr<rgb_image> decode_image(std::string_view file, const decode_options& options);

}  // namespace dynamo::media
