#pragma once

#include <cstdint>

namespace dynamo {

/// The leading blocks of a chain that one worker holds with no gap, in whichever of its tiers.
struct holding {
  std::uint32_t device = 0;  ///< The first so many are on its device.
  std::uint32_t host = 0;    ///< Of the rest, those in memory: in the host tier, or on the device after a gap.
  std::uint32_t disk = 0;    ///< And those that are on disk alone.

  std::uint32_t blocks() const { return device + host + disk; }

  friend bool operator==(const holding&, const holding&) = default;
};

}  // namespace dynamo
