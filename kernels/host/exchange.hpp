#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <vector>

#include "base/communicator.hpp"
#include "kernels/step.hpp"

namespace dynamo::host {

/// The collective operations of `backend`, for one whose rows are floats in host memory. A communicator wants them
/// without gaps, so they pass through a buffer.
class exchange {
public:
  using row_finder = absl::FunctionRef<std::span<float>(int row)>;

  void reserve(const step_limits& limits);

  absl::Status sum_across(communicator& ranks, int rows, row_finder x);
  absl::Status join_columns(communicator& ranks, int rows, row_finder in, row_finder out);

  /// `rows` has a count for each member.
  absl::Status pool_rows(communicator& ranks, std::span<const std::int32_t> rows, row_finder in, row_finder pooled);
  absl::Status return_rows(communicator& ranks, std::span<const std::int32_t> rows, row_finder pooled, row_finder out);

private:
  /// Returns the first row of `member`.
  int count_rows(std::span<const std::int32_t> rows, int member, std::size_t columns);
  void put(int rows, row_finder from, std::size_t offset);
  void take(int rows, std::size_t offset, row_finder to) const;

  std::vector<float> buffer_;
  std::vector<std::size_t> counts_;
};

}  // namespace dynamo::host
