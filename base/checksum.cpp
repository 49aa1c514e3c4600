#include "base/checksum.hpp"

#include <xxhash.h>

#include <array>

#ifdef __x86_64__
// Weak, since only some builds of the library have it. The plain function stops at SSE2.
extern "C" [[gnu::weak]] XXH64_hash_t XXH3_64bits_dispatch(const void* input, std::size_t length);
#endif

namespace dynamo {

std::uint64_t checksum(std::span<const std::byte> bytes) {
#ifdef __x86_64__
  // The first call chooses the vectors without a lock, so it is made once.
  static const bool dispatches = [] {
    if (XXH3_64bits_dispatch == nullptr)
      return false;
    constexpr std::array<std::byte, 512> long_enough_for_vectors{};
    return XXH3_64bits_dispatch(long_enough_for_vectors.data(), long_enough_for_vectors.size()) ==
           XXH3_64bits(long_enough_for_vectors.data(), long_enough_for_vectors.size());
  }();
  if (dispatches)
    return XXH3_64bits_dispatch(bytes.data(), bytes.size());
#endif
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace dynamo
