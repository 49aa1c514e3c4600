#include "media/pictures.hpp"

#include <openssl/sha.h>
#include <zlib.h>

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

std::string big_endian(std::uint32_t value) {
  return {static_cast<char>(value >> 24), static_cast<char>(value >> 16), static_cast<char>(value >> 8),
          static_cast<char>(value)};
}

}  // namespace

const json& expected_of_images(const char* section) {
  static const json all = must(read_json_object(source_path("tests/data/images/expected.json")));
  REQUIRE(!all.at(section).empty());
  return all.at(section);
}

media::image_size size_from(const json& pair) {
  return {pair.at(0).get<int>(), pair.at(1).get<int>()};
}

std::string image_file(std::string_view name) {
  std::ifstream file{source_path("tests/data/images") / name, std::ios::binary};
  REQUIRE(file.good());
  return {std::istreambuf_iterator<char>{file}, {}};
}

std::string short_digest(const void* bytes, std::size_t count) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(static_cast<const unsigned char*>(bytes), count, digest.data());
  std::string text;
  for (int i = 0; i < 8; ++i)
    text += fmt::format("{:02x}", digest[i]);
  return text;
}

media::rgb_image pattern_image(media::image_size size) {
  media::rgb_image image{size};
  for (int y = 0; y < size.height; ++y)
    for (int x = 0; x < size.width; ++x)
      for (int c = 0; c < 3; ++c)
        image.pixels.push_back(x * (3 + c) + y * (7 - 2 * c) + (x / 5 + y / 3 + c) % 3 * 90);
  return image;
}

std::string png_chunk(std::string_view type, std::string_view content) {
  const auto body = std::string{type}.append(content);
  return big_endian(content.size()) + body +
         big_endian(crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size()));
}

std::string png_file(media::image_size size, bool alpha, std::string_view rows, std::string_view other_chunks) {
  std::string packed(compressBound(rows.size()), '\0');
  uLongf length = packed.size();
  REQUIRE(compress2(reinterpret_cast<Bytef*>(packed.data()), &length, reinterpret_cast<const Bytef*>(rows.data()),
                    rows.size(), Z_BEST_SPEED) == Z_OK);
  packed.resize(length);
  const std::string format{8, alpha ? '\6' : '\2', 0, 0, 0};
  return "\x89PNG\r\n\x1A\n" + png_chunk("IHDR", big_endian(size.width) + big_endian(size.height) + format) +
         std::string{other_chunks} + png_chunk("IDAT", packed) + png_chunk("IEND", "");
}

std::string png_file(const media::rgb_image& image) {
  const std::size_t row_bytes = 3 * image.size.width;
  std::string rows;
  for (std::size_t at = 0; at < image.pixels.size(); at += row_bytes)
    rows.append(1, '\0').append(reinterpret_cast<const char*>(&image.pixels[at]), row_bytes);
  return png_file(image.size, false, rows);
}

}  // namespace dynamo::test
