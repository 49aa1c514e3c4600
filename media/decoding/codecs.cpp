#include "media/decoding/codecs.hpp"

namespace dynamo::media {

absl::Status check_declared_size(std::uint32_t width, std::uint32_t height, const decode_options& options) {
  if (std::uint64_t{width} * height > options.max_pixels)
    return invalid("has {}x{} pixels, more than the limit of {}", width, height, options.max_pixels);
  if (width > max_image_side || height > max_image_side)
    return invalid("has {}x{} pixels, more than the limit of {} a side", width, height, max_image_side);
  return absl::OkStatus();
}

void blend_on_background(std::vector<std::uint8_t>& pixels, std::uint32_t background) {
  const std::size_t count = pixels.size() / 4;
  const std::uint8_t* in = pixels.data();
  std::uint8_t* out = pixels.data();
  for (std::size_t pixel = 0; pixel < count; ++pixel, in += 4) {
    const unsigned alpha = in[3];
    for (int channel = 0; channel < 3; ++channel) {
      const unsigned behind = (background >> (16 - 8 * channel)) & 0xFF;
      *out++ = alpha == 255 ? in[channel] : (in[channel] * alpha + behind * (255 - alpha) + 127) / 255;
    }
  }
  pixels.resize(count * 3);
}

}  // namespace dynamo::media
