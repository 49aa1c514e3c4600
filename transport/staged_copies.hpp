#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "transport/device_link.hpp"

namespace dynamo {

/// Bytes in host memory that are on their way to a GPU or from one, so that many small pieces go in one copy.
class staged_copies {
public:
  static constexpr std::size_t usual_bytes = std::size_t{4} << 20U;

  /// Returns where to put the bytes for `target`. That stays valid until the next `upload`, if no more than
  /// `usual_bytes` are added beyond the point at which it is full.
  std::byte* add_upload(std::byte* target, std::size_t bytes);
  bool is_full() const { return buffer_.size() >= usual_bytes; }

  /// `device` may be null if there is nothing to do.
  absl::Status upload(device_link* device);

  /// Fetches the pieces, and makes them point to their copies here.
  absl::Status download(device_link* device, std::span<std::span<const std::byte>> pieces);

private:
  std::vector<std::byte> buffer_;
  std::vector<device_copy> copies_;
};

}  // namespace dynamo
