/// What the fuzz targets share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <utility>

#include "base/status.hpp"

namespace dynamo::fuzz {

inline std::string_view text_of(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

/// An input of two parts has a zero byte between them.
inline std::pair<std::string_view, std::string_view> parts_of(std::string_view input) {
  const auto zero = input.find('\0');
  return {input.substr(0, zero), zero == std::string_view::npos ? "" : input.substr(zero + 1)};
}

/// For the parsers that read a model's folder.
class scratch_folder {
public:
  scratch_folder() {
    auto name = (std::filesystem::temp_directory_path() / "dynamo-fuzz-XXXXXX").string();
    DYNAMO_ASSERT(::mkdtemp(name.data()) != nullptr);
    path_ = name;
  }
  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }

  void write(std::string_view name, std::string_view content) const {
    std::filesystem::remove(path_ / name);  // Truncating a file makes ext4 flush it.
    std::ofstream{path_ / name, std::ios::binary} << content;
  }

private:
  std::filesystem::path path_;
};

}  // namespace dynamo::fuzz
