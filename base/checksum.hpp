#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace dynamo {

/// XXH3's 64 bits, by the widest vectors that this CPU has. The same on every host.
std::uint64_t checksum(std::span<const std::byte> bytes);

}  // namespace dynamo
