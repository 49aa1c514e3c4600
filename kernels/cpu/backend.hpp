#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.hpp"

namespace dynamo {

struct cpu_backend_options {
  int threads = 1;
  std::vector<int> cores;  ///< The threads stay on these; empty leaves them free.
  bool may_spin = true;
  std::string instruction_set;  ///< One of `cpu_instruction_sets()`; empty takes the best.

  /// One of `cpu_bf16_units()`, or empty. With one, steps of patches round the factors of attention, and of products
  /// with bf16 weights, to bf16. Sums stay float32.
  std::string bf16_unit;

  bool quantizes =
      false;  ///< Matrices that may be are kept in int8, and the rows that they multiply are rounded to it.
  bool uses_dot_products = true;  ///< For those, if the CPU has such an instruction. The bits are the same.
};

/// Those that the CPU back end can use on this CPU, best first.
std::vector<std::string> cpu_instruction_sets();

/// What this CPU can multiply bf16 with, best first. They go with the best instruction set only.
std::vector<std::string> cpu_bf16_units();

/// The best of them, or empty if float32 is faster.
std::string fastest_cpu_bf16_unit();

/// Computes in float32 with SIMD kernels on a pool of threads. Weights stay in the width that they were stored in,
/// unless it quantizes.
absl::StatusOr<std::unique_ptr<backend>> make_cpu_backend(const cpu_backend_options& options);

}  // namespace dynamo
