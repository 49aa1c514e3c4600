#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "kernels/backend.hpp"

namespace dynamo {

/// Some operations on a back end, with random inputs that are the same on every one, and exact in bf16. It owns all
/// that it hands out. After a failure to allocate it gives null, so a scenario makes its buffers, asks `is_ready`, and
/// only then queues operations.
class trial {
public:
  explicit trial(backend& device) : device_{device} {}

  backend& device() const { return device_; }
  bool is_ready() const { return status_.ok(); }
  void note(const absl::Status& status) { status_.Update(status); }

  int below(int bound) { return static_cast<int>(random_() % bound); }

  /// From `middle - reach` to `middle + reach`.
  const std::vector<float>& values(std::size_t count, float reach = 1, float middle = 0);

  activations* rows(int count, int columns, precision kind = precision::working);

  /// Queues random values for its first rows.
  void fill(activations& to, int count, int columns, float reach = 1) {
    device_.write(values(std::size_t(count) * columns, reach), to);
  }

  const device_vector* vector(std::span<const float> elements);

  /// In bf16 or f8. Its outputs are about as large as its inputs.
  const device_matrix* matrix(const matrix_spec& spec);

  kv_pool* pool(const kv_spec& spec);

  /// Queues a copy of the first rows into the results.
  void keep(const activations& from, int count, int columns);
  void keep(std::vector<float> outcome) { results_.push_back(std::move(outcome)); }

  /// Runs what has been queued.
  void finish() { note(finish_operations(device_)); }

  const absl::Status& status() const { return status_; }
  const std::deque<std::vector<float>>& results() const { return results_; }

private:
  template <class Buffer>
  Buffer* own(absl::StatusOr<std::unique_ptr<Buffer>> made);

  backend& device_;
  absl::Status status_;
  std::mt19937 random_;
  std::deque<std::vector<float>> inputs_;
  std::deque<std::vector<std::byte>> packed_;
  std::vector<std::unique_ptr<device_buffer>> buffers_;
  std::deque<std::vector<float>> results_;
};

/// What a check relies on beside the back end's plain kernels.
enum class relies_on : std::uint8_t { nothing, library_products, library_f8_products, tensor_attention };

struct kernel_check {
  std::string name;
  relies_on path = relies_on::nothing;
  float tolerance = 0;  ///< Of an error, as a part of the value plus the typical size of its neighbours.
  std::function<void(trial&)> scenario;  ///< It reserves the workspace, and finishes its operations.
};

/// Runs the scenario on `device`, which must be new, and on the reference back end. Returns the largest error, or
/// fails with kDataLoss if that is over the tolerance.
absl::StatusOr<float> compare_with_reference(const kernel_check& check, backend& device);

}  // namespace dynamo
