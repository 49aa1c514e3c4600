#include "media/decoding/orientation.hpp"

#include <algorithm>
#include <cstring>
#include <optional>

namespace dynamo::media {
namespace {

using namespace std::string_view_literals;

std::optional<std::size_t> exif_orientation(std::string_view tiff) {
  if (tiff.starts_with("Exif\0\0"sv))
    tiff.remove_prefix(6);
  const bool big_endian = tiff.starts_with("MM");
  if (!big_endian && !tiff.starts_with("II"))
    return std::nullopt;
  // Zero beyond the end.
  const auto number = [&](std::size_t at, std::size_t bytes) {
    std::size_t value = 0;
    for (std::size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i)
      value = value << 8 | static_cast<unsigned char>(tiff[at + (big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  constexpr std::size_t orientation_tag = 0x112;
  constexpr std::size_t long_type = 4;
  constexpr std::size_t entry_bytes = 12;
  const auto directory = number(4, 4);
  for (std::size_t at = directory + 2, left = number(directory, 2); left > 0; --left, at += entry_bytes)
    if (number(at, 2) == orientation_tag)
      return number(at + 8, number(at + 2, 2) == long_type ? 4 : 2);
  return std::nullopt;
}

std::size_t xmp_orientation(std::string_view xmp) {
  for (const auto opening : {"tiff:Orientation=\""sv, "tiff:Orientation>"sv})
    if (const auto at = xmp.find(opening); at != std::string_view::npos && at + opening.size() < xmp.size())
      return xmp[at + opening.size()] - '0';
  return 1;
}

}  // namespace

int read_orientation(std::string_view exif, std::string_view xmp) {
  const auto value = exif_orientation(exif).value_or(xmp_orientation(xmp));
  return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
}

rgb_image turn_upright(rgb_image stored, int orientation) {
  if (orientation == 1)
    return stored;
  const auto [width, height] = stored.size;
  const bool swaps = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const std::ptrdiff_t row_bytes = std::ptrdiff_t{3} * width;
  const std::ptrdiff_t along_row = from_right ? -3 : 3;
  const std::ptrdiff_t along_column = from_bottom ? -row_bytes : row_bytes;
  const auto x_step = swaps ? along_column : along_row;
  const auto y_step = swaps ? along_row : along_column;
  const auto* corner = &stored.pixels[(from_right ? row_bytes - 3 : 0) + (from_bottom ? (height - 1) * row_bytes : 0)];

  rgb_image upright{swaps ? image_size{height, width} : stored.size, std::vector<std::uint8_t>(stored.pixels.size())};
  const auto size = upright.size;
  auto* out = upright.pixels.data();
  // In bands, so that the rows that a quarter turn reads across stay in the cache.
  const int band = swaps ? 64 : size.width;
  for (int left = 0; left < size.width; left += band)
    for (int y = 0; y < size.height; ++y)
      for (int x = left; x < std::min(left + band, size.width); ++x)
        std::memcpy(out + 3 * (std::ptrdiff_t{y} * size.width + x), corner + (y * y_step + x * x_step), 3);
  return upright;
}

}  // namespace dynamo::media
