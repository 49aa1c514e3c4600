#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "transport/bulk.hpp"
#include "transport/device_link.hpp"

namespace dynamo {

/// An address that a peer has given.
inline std::byte* foreign_pointer(std::uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Ranges of memory, addressed as if they lay end to end. It touches none of them, so they may be another process's.
class memory_ranges {
public:
  memory_ranges() = default;
  explicit memory_ranges(std::vector<std::span<std::byte>> ranges, device_link* device = nullptr)
      : ranges_{std::move(ranges)}, device_{device} {}

  /// Null unless the first range lies on a GPU.
  device_link* device() const { return device_; }
  bool is_on_device(std::size_t offset) const { return device_ != nullptr && offset < ranges_.front().size(); }

  std::span<const std::span<std::byte>> list() const { return ranges_; }

  /// Nothing unless all the bytes lie in one range.
  std::optional<std::span<std::byte>> find(std::size_t offset, std::size_t bytes) const {
    for (const auto range : ranges_) {
      if (lies_within(offset, bytes, range.size()))
        return range.subspan(offset, bytes);
      if (offset < range.size())
        break;
      offset -= range.size();
    }
    return std::nullopt;
  }

  /// For bytes that `find` has found.
  std::span<std::byte> at(std::size_t offset, std::size_t bytes) const {
    const auto found = find(offset, bytes);
    DYNAMO_ASSERT(found.has_value());
    return *found;
  }

private:
  std::vector<std::span<std::byte>> ranges_;
  device_link* device_ = nullptr;
};

}  // namespace dynamo
