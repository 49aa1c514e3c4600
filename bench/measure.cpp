#include "measure.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>

namespace dynamo::bench {

double thread_seconds() {
  timespec now{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

std::string latencies::summary() const {
  auto sorted = microseconds_;
  std::ranges::sort(sorted);
  const auto at = [&](std::size_t thousandths) { return sorted.at(sorted.size() * thousandths / 1000); };
  return fmt::format("p50 {:.1f} us, p99 {:.1f} us, p99.9 {:.1f} us", at(500), at(990), at(999));
}

}  // namespace dynamo::bench
