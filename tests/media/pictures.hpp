#pragma once

#include <string>
#include <string_view>

#include "base/json.hpp"
#include "media/image.hpp"

namespace dynamo::test {

/// A list in what scripts/expected/images.py wrote.
const json& expected_of_images(const char* section);

media::image_size size_from(const json& pair);

/// The bytes of a file in tests/data/images.
std::string image_file(std::string_view name);

/// As that script abbreviates SHA-256.
std::string short_digest(const void* bytes, std::size_t count);

/// The pattern that the script draws.
media::rgb_image pattern_image(media::image_size size);

std::string png_chunk(std::string_view type, std::string_view content);

/// With 8 bits a sample. `rows` need not fit the size, and each starts with its filter byte.
std::string png_file(media::image_size size, bool alpha, std::string_view rows, std::string_view other_chunks = "");

std::string png_file(const media::rgb_image& image);

}  // namespace dynamo::test
