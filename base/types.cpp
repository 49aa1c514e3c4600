#include "base/types.hpp"

#include <random>

namespace dynamo {

std::uint64_t random_id() {
  thread_local auto generator = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64{seed};
  }();
  return std::uniform_int_distribution<std::uint64_t>{1, (std::uint64_t{1} << 53) - 1}(generator);
}

}  // namespace dynamo
