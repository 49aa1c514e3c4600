#include "base/types.hpp"

#include <unistd.h>

#include "base/status.hpp"

namespace dynamo {

std::uint64_t random_id() {
  // From the kernel each time: a generator's state would be copied by fork.
  std::uint64_t bits = 0;
  while (bits >> 11 == 0)
    DYNAMO_ASSERT(::getentropy(&bits, sizeof bits) == 0);
  return bits >> 11;
}

}  // namespace dynamo
