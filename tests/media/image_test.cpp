#include "media/image.hpp"

#include <fcntl.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/unique_fd.hpp"
#include "media/pictures.hpp"
#include "support/environment.hpp"

namespace dynamo::media {
namespace {

using namespace std::string_literals;
using test::fails_with;
using test::image_file;
using test::must;

absl::Status decoding(std::string_view file, const decode_options& options = {}) {
  return decode_image(file, options).status();
}

std::vector<std::uint8_t> pixels_of(std::string_view file, const decode_options& options = {}) {
  return must(decode_image(file, options)).pixels;
}

TEST_CASE("files of every kind decode to Pillow's pixels, upright and on the background") {
  for (const auto& expected : test::expected_of_images("decoded")) {
    const auto name = expected.at("file").get<std::string>();
    CAPTURE(name);
    const auto white = must(decode_image(image_file(name), {}));
    CHECK(white.size == test::size_from(expected.at("size")));
    CHECK(test::short_digest(white.pixels.data(), white.pixels.size()) == expected.at("white").get<std::string>());
    const auto blue = pixels_of(image_file(name), {.background = 0x1080F0});
    CHECK(test::short_digest(blue.data(), blue.size()) == expected.at("blue").get<std::string>());
  }
}

TEST_CASE("a 40x20 JPEG with orientation 6 is 20x40") {
  CHECK(must(decode_image(image_file("wide-turned.jpg"), {})).size == image_size{20, 40});
}

TEST_CASE("black on a transparent PNG stays apart from its background") {
  const auto file = test::png_file({3, 1}, true, "\0\0\0\0\xFF\0\0\0\0\0\0\0\x80"s);
  CHECK(pixels_of(file) == std::vector<std::uint8_t>{0, 0, 0, 255, 255, 255, 127, 127, 127});
  CHECK(pixels_of(file, {.background = 0x204060}) == std::vector<std::uint8_t>{0, 0, 0, 32, 64, 96, 16, 32, 48});
}

TEST_CASE("a small file that declares a huge image is refused for that") {
  constexpr std::string_view refusal = "has 15000x15000 pixels, more than the limit of 64000000";
  CHECK(fails_with(decoding(test::png_file({15000, 15000}, false, "")), refusal));
  auto jpeg = image_file("baseline.jpg");
  jpeg.replace(jpeg.find("\xFF\xC0") + 5, 4, "\x3A\x98\x3A\x98");
  CHECK(fails_with(decoding(jpeg), refusal));
  auto webp = image_file("lossy.webp");
  webp.replace(webp.find("\x9D\x01\x2A") + 3, 4, "\x98\x3A\x98\x3A");
  CHECK(fails_with(decoding(webp), refusal));
  CHECK(fails_with(decoding(test::png_file({2'000'000'000, 2'000'000'000}, true, "")), "limit of 64000000"));
  CHECK(fails_with(decoding(test::png_file({60'000'000, 1}, true, "")), "limit of 65535 a side"));

  for (const char* name : {"baseline.jpg", "rgb.png", "lossless-animated.webp"}) {
    CHECK(decoding(image_file(name), {.max_pixels = 21 * 13}).ok());
    CHECK(fails_with(decoding(image_file(name), {.max_pixels = 21 * 13 - 1}), "has 21x13 pixels"));
  }
}

TEST_CASE("a file that is cut short is called truncated, unless all of its pixels are there") {
  for (const std::string name : {"baseline.jpg", "progressive.jpg", "restarts.jpg", "orientation-6.jpg", "rgba.png",
                                 "interlaced.png", "palette-trns.png", "lossy-alpha.webp", "lossless.webp"}) {
    CAPTURE(name);
    const auto file = image_file(name);
    const auto whole = pixels_of(file);
    for (std::size_t size = 12; size < file.size(); ++size) {
      const auto image = decode_image(file.substr(0, size), {});
      REQUIRE((image.ok() ? image->pixels == whole : fails_with(image.status(), "is a truncated")));
    }
    CHECK(pixels_of(file + "bytes after the end") == whole);
  }
  const auto jpeg = image_file("baseline.jpg");
  CHECK(decoding(jpeg.substr(0, jpeg.size() - 2)).ok());
  const auto png = image_file("rgb.png");
  CHECK(decoding(png.substr(0, png.size() - 12)).ok());
}

TEST_CASE("damage is named") {
  auto png = image_file("rgb.png");
  png[png.find("IHDR") + 7] ^= 1;
  CHECK(fails_with(decoding(png), "is a damaged PNG file (IHDR: CRC error)"));
  CHECK(fails_with(decoding(test::png_file({4, 4}, false, std::string(13, '\0'))), "Not enough image data"));

  auto jpeg = image_file("baseline.jpg");
  CHECK(fails_with(decoding(jpeg.substr(0, jpeg.size() - 40) + "\xFF\xD9"), "is a damaged JPEG file (Corrupt"));
  jpeg[jpeg.find("\xFF\xC0") + 4] = 12;
  CHECK(fails_with(decoding(jpeg), "is an unsupported kind of JPEG file"));

  auto webp = image_file("lossless.webp");
  CHECK(fails_with(decoding(webp.replace(25, webp.size(), webp.size() - 25, '\xFF')), "is a damaged WebP file"));
}

TEST_CASE("files with random damage give an image or an error, and nothing on stderr") {
  const test::scratch_folder folder;
  const auto log = folder.write("stderr", "");
  const unique_fd original{::dup(STDERR_FILENO)};
  std::vector<std::string> files;
  for (const auto& expected : test::expected_of_images("decoded"))
    files.push_back(image_file(expected.at("file").get<std::string>()));
  ::dup2(unique_fd{::open(log.c_str(), O_WRONLY)}.get(), STDERR_FILENO);
  std::mt19937 random{1};
  int refused = 0;
  for (std::size_t round = 0; round < 6000; ++round) {
    auto file = files[round % files.size()];
    for (auto changes = 1 + random() % 3; changes > 0; --changes)
      file[random() % file.size()] = static_cast<char>(random());
    const auto image = decode_image(file, {.max_pixels = 100'000});
    refused += image.ok() ? 0 : 1;
    if (image.ok())
      CHECK(image->pixels.size() == std::size_t{3} * image->size.width * image->size.height);
    else
      CHECK(absl::IsInvalidArgument(image.status()));
  }
  ::dup2(original.get(), STDERR_FILENO);
  CHECK(refused > 1000);
  CHECK(std::filesystem::file_size(log) == 0);
}

TEST_CASE("the work that a small file can cause is bounded") {
  SUBCASE("scans of a progressive JPEG") {
    // A grey block, with each coefficient in a scan of its own and then refined in another.
    const auto progressive = [](int coefficients) {
      const auto scan = [](char k, char bits) { return "\xFF\xDA\0\x08\1\1\0"s + std::string{k, k, bits, '\x7F'}; };
      const auto table = [](char kind) { return "\xFF\xC4\0\x14"s + kind + '\1' + std::string(16, '\0'); };
      auto file = "\xFF\xD8\xFF\xDB\0\x43\0"s + std::string(64, '\1') + "\xFF\xC2\0\x0B\x08\0\x08\0\x08\1\1\x11\0"s +
                  table(0) + table(0x10);
      for (int k = 0; k < coefficients; ++k)
        file += scan(static_cast<char>(k), 0x01) + scan(static_cast<char>(k), 0x10);
      return file + "\xFF\xD9";
    };
    CHECK(pixels_of(progressive(50)) == std::vector<std::uint8_t>(3 * 64, 128));
    CHECK(fails_with(decoding(progressive(51)), "more than the limit of 100 scans"));
  }
  SUBCASE("metadata in a JPEG") {
    auto file = image_file("orientation-6.jpg");
    const auto expected = pixels_of(file);
    std::string markers;
    for (int i = 0; i < 200'000; ++i)
      markers += "\xFF\xE1\0\2"s;
    CHECK(pixels_of(file.insert(2, markers)) == expected);
  }
  SUBCASE("text in a PNG, which is skipped unread") {
    const auto text = test::png_chunk("tEXt", "note\0"s + std::string(9 << 20, 'a')) +
                      test::png_chunk("zTXt", "note\0\0not deflate"s);
    CHECK(pixels_of(test::png_file({1, 1}, false, "\0\1\2\3"s, text)) == std::vector<std::uint8_t>{1, 2, 3});
  }
  SUBCASE("data beyond a PNG's last row") {
    CHECK(decoding(test::png_file({1, 1}, false, std::string(100, '\0'))).ok());
    CHECK(fails_with(decoding(test::png_file({1, 1}, false, std::string(20 << 20, '\0'))), "far more data"));
  }
}

TEST_CASE("EXIF data that cannot be read leaves an image as it is stored") {
  for (const auto& exif : {""s, "MM"s, "MM\0*\xFF\xFF\xFF\xFF"s, "II*\0\x08\0\0\0\xFF\xFF\x12\x01\x03"s,
                           "II*\0\x08\0\0\0\1\0\x12\x01\x03\0\1\0\0\0\x09\0\0\0"s}) {
    const auto file = test::png_file({2, 1}, false, "\0\1\2\3\4\5\6"s, test::png_chunk("eXIf", exif));
    CHECK(must(decode_image(file, {})).size == image_size{2, 1});
    CHECK(pixels_of(file).front() == 1);
  }
}

TEST_CASE("other formats are refused by name") {
  const std::pair<std::string, std::string> cases[] = {
      {"", "is empty"},
      {"GIF89a", "is a GIF file, not a JPEG, PNG or WebP file"},
      {"BM6\0"s, "a BMP file"},
      {"II*\0"s, "a TIFF file"},
      {"MM\0*"s, "a TIFF file"},
      {"\0\0\0 ftypheic\0\0\0\0mif1"s, "a HEIC file"},
      {"\0\0\0 ftypmif1\0\0\0\0avif"s, "an AVIF file"},
      {"\0\0\0 ftypisom"s, "a video"},
      {"%PDF-1.7", "a PDF file"},
      {"<?xml version='1.0'?>\n<svg>", "an SVG file"},
      {"\xEF\xBB\xBF\n<!DOCTYPE HTML><svg>", "an HTML page"},
      {R"({"error": 1})", "JSON text"},
      {"iVBORw0KGgoAAAA", "base64 text"},
      {"RIFF\0\0\0\0WAVE"s, "is not a JPEG, PNG or WebP file"},
      {" ", "is not a JPEG, PNG or WebP file"},
  };
  for (const auto& [file, message] : cases)
    CHECK(fails_with(decoding(file), message));
}

}  // namespace
}  // namespace dynamo::media
