#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/backend.hpp"

namespace dynamo {

struct gpu_facts {
  std::string name;
  int capability = 0;  ///< 90 for 9.0.
  std::uint64_t memory_bytes = 0;
  int multiprocessors = 0;
  bool has_fabric = false;  ///< It supports memory handles that reach the other hosts of an NVLink domain.
  std::vector<int> peers;   ///< The GPUs of this host whose memory it can read directly.
};

/// What a GPU back end has a slower way of doing too.
struct fast_paths {
  bool library_products = true;     ///< cuBLASLt, for bf16 weights.
  bool library_f8_products = true;  ///< The same for f8, on Hopper. Inputs are rounded to f8 too.
  bool tensor_attention = true;
};

struct gpu_memory {
  std::uint64_t total = 0;
  std::uint64_t free = 0;
  std::uint64_t own = 0;  ///< What this back end has allocated.
};

/// Works in bf16. The order of its sums depends on the size of a step, so the last bits of a row's results do too.
class gpu_backend : public backend {
public:
  virtual absl::StatusOr<gpu_memory> memory() const = 0;

  /// Those that some operation has taken. A GPU or a shape may not suit one.
  virtual fast_paths paths_taken() const = 0;

  /// Keeps the operations that `queue` queues, from `begin_step` to `sample`, without running them. They are for a step
  /// that has that many runs, each of one row that is sampled.
  virtual absl::Status record(int rows, absl::FunctionRef<void()> queue) = 0;

  /// Queues the smallest recording that can run the step. False if there is none.
  virtual bool replay(const step_inputs& step, std::span<sample_result> results) = 0;

  virtual void drop_recordings() = 0;
};

}  // namespace dynamo
