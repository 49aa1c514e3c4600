#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>

#include "media/decoding/codecs.hpp"

namespace dynamo::media {
namespace {

std::string_view webp_chunk(const WebPDemuxer* parts, const char* name) {
  WebPChunkIterator found{};
  if (WebPDemuxGetChunk(parts, name, 1, &found) == 0)
    return {};
  const std::string_view content{reinterpret_cast<const char*>(found.chunk.bytes), found.chunk.size};
  WebPDemuxReleaseChunkIterator(&found);
  return content;
}

}  // namespace

absl::StatusOr<stored_image> decode_webp(std::string_view file, const decode_options& options) {
  const WebPData data{reinterpret_cast<const std::uint8_t*>(file.data()), file.size()};
  const auto riff_bytes = data.bytes[4] | data.bytes[5] << 8 | data.bytes[6] << 16 | std::size_t{data.bytes[7]} << 24;
  if (riff_bytes + 8 > file.size())
    return invalid("is a truncated WebP file");
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> parts{WebPDemux(&data), WebPDemuxDelete};
  WebPIterator frame{};
  if (parts == nullptr || WebPDemuxGetFrame(parts.get(), 1, &frame) == 0)
    return invalid("is a damaged WebP file (its chunks do not make up an image)");
  const std::unique_ptr<WebPIterator, void (*)(WebPIterator*)> release{&frame, WebPDemuxReleaseIterator};

  const auto width = WebPDemuxGetI(parts.get(), WEBP_FF_CANVAS_WIDTH);
  const auto height = WebPDemuxGetI(parts.get(), WEBP_FF_CANVAS_HEIGHT);
  DYNAMO_RETURN_IF_ERROR(check_declared_size(width, height, options));
  stored_image result{.image = {.size = {static_cast<int>(width), static_cast<int>(height)}},
                      .exif = webp_chunk(parts.get(), "EXIF"),
                      .xmp = webp_chunk(parts.get(), "XMP ")};

  // An animation's first frame may cover only a part of the canvas, within which the demuxer has found it to lie.
  const bool opaque = frame.has_alpha == 0 && result.image.size == image_size{frame.width, frame.height};
  const std::size_t channels = opaque ? 3 : 4;
  auto& pixels = result.image.pixels;
  pixels.resize(channels * width * height);
  const std::size_t start = (std::size_t{width} * frame.y_offset + frame.x_offset) * channels;
  const auto decode = opaque ? WebPDecodeRGBInto : WebPDecodeRGBAInto;
  if (decode(frame.fragment.bytes, frame.fragment.size, &pixels[start], pixels.size() - start,
             static_cast<int>(channels * width)) == nullptr)
    return invalid("is a damaged WebP file (its pixels cannot be decoded)");
  if (!opaque)
    blend_on_background(pixels, options.background);
  return result;
}

}  // namespace dynamo::media
