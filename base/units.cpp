#include "base/units.hpp"

#include <fmt/core.h>

#include <array>

namespace dynamo {

std::string format_bytes(std::uint64_t bytes) {
  constexpr std::array names{"B", "KiB", "MiB", "GiB", "TiB"};
  std::size_t unit = 0;
  while (unit + 1 < names.size() && bytes >> (10 * (unit + 1)) != 0)
    ++unit;
  const auto scale = std::uint64_t{1} << (10 * unit);
  if (bytes % scale == 0)
    return fmt::format("{}{}", bytes / scale, names[unit]);
  return fmt::format("{:.1f}{}", static_cast<double>(bytes) / static_cast<double>(scale), names[unit]);
}

}  // namespace dynamo
