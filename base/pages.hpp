/// Memory straight from the kernel.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/status.hpp"

namespace dynamo {

/// Zeroed bytes on a cache line's boundary. They take no physical memory until they are written.
using memory_block = std::shared_ptr<std::byte>;

/// Starts on a huge page's boundary.
absl::StatusOr<memory_block> map_pages(std::size_t bytes);

/// Covers only the huge pages that `bytes` fills, so none is wasted. A kernel without them refuses, which is harmless.
void prefer_huge_pages(const memory_block& memory, std::size_t bytes);

}  // namespace dynamo
