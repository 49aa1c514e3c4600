#include "media/image.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <string>

#include "media/decoding/codecs.hpp"
#include "media/decoding/orientation.hpp"

namespace dynamo::media {
namespace {

using namespace std::string_view_literals;

bool has_at(std::string_view file, std::size_t offset, std::string_view magic) {
  return file.size() >= offset && file.substr(offset).starts_with(magic);
}

/// What is often sent or served in place of an image that can be read. Empty if it is none of those.
std::string_view other_format(std::string_view file) {
  struct signature {
    std::size_t offset;
    std::string_view magic;
    std::string_view name;
  };
  static constexpr signature signatures[] = {
      {0, "GIF8", "a GIF file"},
      {0, "BM", "a BMP file"},
      {0, "II*\0"sv, "a TIFF file"},
      {0, "MM\0*"sv, "a TIFF file"},
      {0, "\xFF\x0A", "a JPEG XL file"},
      {4, "JXL ", "a JPEG XL file"},
      {4, "jP  ", "a JPEG 2000 file"},
      {0, "\0\0\1\0"sv, "an ICO file"},
      {0, "8BPS", "a Photoshop file"},
      {0, "%PDF", "a PDF file"},
      {0, "PK\3\4", "a ZIP file"},
      {0, "\x1F\x8B", "a gzip file"},
      {0, "\x1A\x45\xDF\xA3", "a video"},
      {0, "/9j/", "base64 text"},
      {0, "iVBORw0KGgo", "base64 text"},
      {0, "UklGR", "base64 text"},
      {0, "data:", "the text of a data URL"},
  };
  for (const auto& [offset, magic, name] : signatures)
    if (has_at(file, offset, magic))
      return name;

  std::string start{file.substr(0, 1024)};
  absl::AsciiStrToLower(&start);
  const auto mentions = [&](std::string_view word) { return start.find(word) != std::string::npos; };
  if (has_at(file, 4, "ftyp")) {
    start.resize(std::min<std::size_t>(start.size(), 40));
    if (mentions("avif") || mentions("avis"))
      return "an AVIF file";
    return mentions("heic") || mentions("heix") || mentions("mif1") || mentions("msf1") ? "a HEIC file" : "a video";
  }
  const auto first = start.find_first_not_of(" \t\r\n\xEF\xBB\xBF");
  if (first == std::string::npos)
    return {};
  if (start[first] == '<') {
    if (mentions("<html") || mentions("<!doctype html"))
      return "an HTML page";
    return mentions("<svg") ? "an SVG file" : "an XML or HTML document";
  }
  return start[first] == '{' ? "JSON text" : "";
}

absl::StatusOr<stored_image> decode_as_stored(std::string_view file, const decode_options& options) {
  if (file.starts_with("\xFF\xD8\xFF"))
    return decode_jpeg(file, options);
  if (file.starts_with("\x89PNG"))
    return decode_png(file, options);
  if (file.starts_with("RIFF") && has_at(file, 8, "WEBP"))
    return decode_webp(file, options);
  if (file.empty())
    return invalid("is empty");
  if (const auto name = other_format(file); !name.empty())
    return invalid("is {}, not a JPEG, PNG or WebP file", name);
  return invalid("is not a JPEG, PNG or WebP file");
}

}  // namespace

absl::StatusOr<rgb_image> decode_image(std::string_view file, const decode_options& options) {
  DYNAMO_ASSIGN_OR_RETURN(auto stored, decode_as_stored(file, options));
  return turn_upright(std::move(stored.image), read_orientation(stored.exif, stored.xmp));
}

}  // namespace dynamo::media
