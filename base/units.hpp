#pragma once

#include <cstdint>
#include <string>

namespace dynamo {

/// "512MiB", or "1.5GiB" for a size that is no whole number of its unit.
std::string format_bytes(std::uint64_t bytes);

}  // namespace dynamo
