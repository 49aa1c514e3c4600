#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

#include "base/status.hpp"

namespace dynamo {

/// Reads a whole text file, or a pipe, without its UTF-8 byte order mark. Errors name the file; a missing one is
/// kNotFound, and UTF-16 is refused by name.
absl::StatusOr<std::string> read_text_file(const std::filesystem::path& path, std::size_t max_bytes);

}  // namespace dynamo
