/// How a block is named and framed, on disk and in a bucket alike. docs/stored-formats.md describes it.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "engine/kv/stores/stores.hpp"

namespace dynamo {

/// What comes before a stored block's bytes.
using block_header = std::array<std::byte, 64>;

/// The stored form of one worker's blocks.
class block_format {
public:
  explicit block_format(const host_blocks& blocks);

  /// Differs between formats and between versions.
  const std::string& folder() const { return folder_; }

  /// Of a file or an object, with its header.
  std::size_t stored_bytes() const { return sizeof(block_header) + block_bytes_; }

  std::span<std::byte> bytes_of(const block_descriptor& block) const;
  block_header header_of(const block_descriptor& block) const;

  /// For a block that was read from `size` stored bytes. The error is kDataLoss, and names `source`.
  absl::Status check(const block_descriptor& block, const block_header& header, std::size_t size,
                     std::string_view source) const;

private:
  std::span<std::byte> memory_;
  std::size_t block_bytes_;
  block_hash tag_;
  std::string folder_;
};

std::string block_name(const block_hash& hash);

/// The inverse of `block_name`.
std::optional<block_hash> parse_block_name(std::string_view name);

/// Whether some format or version has a folder of this name.
bool is_format_folder(std::string_view name);

}  // namespace dynamo
