#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace dynamo::bench {

/// The CPU time that this thread has used, the kernel's work for it included.
double thread_seconds();

/// The wall-clock times of many short calls.
class latencies {
public:
  template <class Call>
  void time(const Call& call) {
    const auto start = std::chrono::steady_clock::now();
    call();
    const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
    add(taken.count());
  }

  void add(double microseconds) { microseconds_.push_back(microseconds); }

  /// "p50 1.2 us, p99 3.4 us, p99.9 5.6 us", after at least one call.
  std::string summary() const;

private:
  std::vector<double> microseconds_;
};

}  // namespace dynamo::bench
