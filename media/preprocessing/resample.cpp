#include "media/preprocessing/resample.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "media/preprocessing/line_filter.hpp"

namespace dynamo::media {
namespace {

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

double reach_of(resample_filter filter) {
  return filter == resample_filter::lanczos ? 3 : filter == resample_filter::bicubic ? 2 : 1;
}

double weight_at(resample_filter filter, double offset) {
  const double x = std::abs(offset);
  if (x >= reach_of(filter))
    return 0;
  if (filter == resample_filter::lanczos)
    return sinc(x) * sinc(x / 3);
  if (filter == resample_filter::bilinear)
    return 1 - x;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

/// Equality with Pillow rests on the order of these operations.
line_filter design_filter(int from, int to, resample_filter filter) {
  const double scale = static_cast<double>(from) / to;
  const double stretch = std::max(scale, 1.0);
  const double reach = reach_of(filter) * stretch;
  line_filter result;
  std::vector<double> exact;
  for (int line = 0; line < to; ++line) {
    const double centre = (line + 0.5) * scale;
    const int first = std::max(static_cast<int>(std::floor(centre - reach + 0.5)), 0);
    const int end = std::min(static_cast<int>(std::floor(centre + reach + 0.5)), from);
    exact.clear();
    double total = 0;
    for (int source = first; source < end; ++source)
      total += exact.emplace_back(weight_at(filter, (source - centre + 0.5) * (1 / stretch)));
    result.windows.push_back({first, end - first});
    for (const double weight : exact)
      result.weights.push_back(
          static_cast<std::int32_t>(weight / total * (1 << line_filter::fraction_bits) + std::copysign(0.5, weight)));
  }
  return result;
}

rgb_image blank_image(image_size size) {
  return {size, std::vector<std::uint8_t>(std::size_t{3} * size.width * size.height)};
}

rgb_image change_height(const rgb_image& image, int height, resample_filter filter) {
  auto result = blank_image({image.size.width, height});
  apply_filter(design_filter(image.size.height, height, filter), image.pixels.data(), std::size_t{3} * image.size.width,
               result.pixels.data());
  return result;
}

/// A band of rows at a time is turned on its side, so that its columns are lines that fill whole vectors.
rgb_image change_width(const rgb_image& image, int width, resample_filter filter) {
  constexpr std::size_t band_rows = 16;
  constexpr std::size_t column_bytes = 3 * band_rows;
  const std::size_t from = image.size.width;
  const std::size_t to = width;
  const std::size_t height = image.size.height;
  const auto columns = design_filter(image.size.width, width, filter);
  auto result = blank_image({width, image.size.height});
  std::vector<std::uint8_t> before(from * column_bytes);
  std::vector<std::uint8_t> after(to * column_bytes);
  std::uint8_t* const turned = before.data();
  std::uint8_t* const filtered = after.data();
  for (std::size_t top = 0; top < height; top += band_rows) {
    const std::size_t rows = std::min(band_rows, height - top);
    const std::uint8_t* in = &image.pixels[3 * top * from];
    std::uint8_t* out = &result.pixels[3 * top * to];
    for (std::size_t x = 0; x < from; ++x)
      for (std::size_t y = 0; y < rows; ++y)
        std::memcpy(turned + x * column_bytes + 3 * y, in + 3 * (y * from + x), 3);
    apply_filter(columns, turned, column_bytes, filtered);
    for (std::size_t y = 0; y < rows; ++y)
      for (std::size_t x = 0; x < to; ++x)
        std::memcpy(out + 3 * (y * to + x), filtered + x * column_bytes + 3 * y, 3);
  }
  return result;
}

}  // namespace

rgb_image resample(const rgb_image& image, image_size size, resample_filter filter) {
  const int fewer_columns = image.size.width - size.width;
  const int fewer_rows = image.size.height - size.height;
  if (fewer_columns == 0)
    return fewer_rows == 0 ? image : change_height(image, size.height, filter);
  if (fewer_rows == 0)
    return change_width(image, size.width, filter);
  // Each pass rounds to bytes, so the order shows. This is Pillow's.
  if (fewer_rows > 0 && fewer_rows > 2 * fewer_columns)
    return change_width(change_height(image, size.height, filter), size.width, filter);
  return change_height(change_width(image, size.width, filter), size.height, filter);
}

}  // namespace dynamo::media
