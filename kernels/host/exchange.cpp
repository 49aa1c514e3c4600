#include "kernels/host/exchange.hpp"

#include <algorithm>

#include "base/index_range.hpp"

namespace dynamo::host {

void exchange::reserve(const step_limits& limits) {
  if (limits.ranks == 1)
    return;
  const std::size_t rows = std::max(limits.tokens, limits.samples);
  buffer_.resize(std::max(rows * limits.hidden_size, std::size_t(limits.samples) * limits.vocab_size));
  counts_.reserve(limits.ranks);
}

absl::Status exchange::sum_across(communicator& ranks, int rows, row_finder x) {
  if (rows == 0)
    return absl::OkStatus();
  put(rows, x, 0);
  DYNAMO_RETURN_IF_ERROR(ranks.all_reduce({buffer_.data()}, rows * x(0).size()));
  take(rows, 0, x);
  return absl::OkStatus();
}

absl::Status exchange::join_columns(communicator& ranks, int rows, row_finder in, row_finder out) {
  if (rows == 0)
    return absl::OkStatus();
  const auto share = [&](int member) { return share_of(static_cast<int>(out(0).size()), member, ranks.members()); };
  counts_.clear();
  for (int member = 0; member < ranks.members(); ++member)
    counts_.push_back(std::size_t(rows) * share(member).count);
  put(rows, in, std::size_t(rows) * share(ranks.member()).first);
  DYNAMO_RETURN_IF_ERROR(ranks.all_gather({buffer_.data()}, counts_));
  for (int member = 0; member < ranks.members(); ++member) {
    const auto columns = share(member);
    take(rows, std::size_t(rows) * columns.first,
         [&](int row) { return out(row).subspan(columns.first, columns.count); });
  }
  return absl::OkStatus();
}

absl::Status exchange::pool_rows(communicator& ranks, std::span<const std::int32_t> rows, row_finder in,
                                 row_finder pooled) {
  const auto columns = pooled(0).size();
  const int first = count_rows(rows, ranks.member(), columns);
  put(rows[ranks.member()], in, first * columns);
  DYNAMO_RETURN_IF_ERROR(ranks.all_gather({buffer_.data()}, counts_));
  take(total_of(rows), 0, pooled);
  return absl::OkStatus();
}

absl::Status exchange::return_rows(communicator& ranks, std::span<const std::int32_t> rows, row_finder pooled,
                                   row_finder out) {
  const auto columns = pooled(0).size();
  const int first = count_rows(rows, ranks.member(), columns);
  put(total_of(rows), pooled, 0);
  DYNAMO_RETURN_IF_ERROR(ranks.reduce_scatter({buffer_.data()}, counts_));
  take(rows[ranks.member()], first * columns, out);
  return absl::OkStatus();
}

int exchange::count_rows(std::span<const std::int32_t> rows, int member, std::size_t columns) {
  counts_.clear();
  for (const int count : rows)
    counts_.push_back(count * columns);
  return total_of(rows.first(member));
}

void exchange::put(int rows, row_finder from, std::size_t offset) {
  for (int row = 0; row < rows; ++row) {
    const auto values = from(row);
    DYNAMO_ASSERT(offset + values.size() <= buffer_.size());
    std::ranges::copy(values, &buffer_[offset]);
    offset += values.size();
  }
}

void exchange::take(int rows, std::size_t offset, row_finder to) const {
  for (int row = 0; row < rows; ++row) {
    const auto values = to(row);
    std::copy_n(&buffer_[offset], values.size(), values.begin());
    offset += values.size();
  }
}

}  // namespace dynamo::host
