#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kernels/backend.hpp"
#include "kernels/host/exchange.hpp"
#include "kernels/host/stream.hpp"

namespace dynamo::host {

/// What the back ends that compute on the host do alike. One must end its stream before its own members end.
class host_backend : public backend {
public:
  void sum_across(communicator& ranks, row_set rows, activations& x) override {
    stream_.enqueue(
        [this, &ranks, rows, &x] { stream_.check(exchange_.sum_across(ranks, counts_[rows], row_finder_of(x))); });
  }

  void join_columns(communicator& ranks, const activations& in, activations& out) override {
    stream_.enqueue([this, &ranks, &in, &out] {
      stream_.check(exchange_.join_columns(ranks, counts_[row_set::sampled], row_finder_of(in), row_finder_of(out)));
    });
  }

  void pool_rows(communicator& ranks, row_set rows, const activations& in, activations& pooled) override {
    stream_.enqueue([this, &ranks, rows, &in, &pooled] {
      stream_.check(exchange_.pool_rows(ranks, rows_by_group(step_, rows), row_finder_of(in), row_finder_of(pooled)));
    });
  }

  void return_rows(communicator& ranks, row_set rows, activations& pooled, activations& out) override {
    stream_.enqueue([this, &ranks, rows, &pooled, &out] {
      stream_.check(
          exchange_.return_rows(ranks, rows_by_group(step_, rows), row_finder_of(pooled), row_finder_of(out)));
    });
  }

  void fence(fence_callback passed) override { stream_.fence(std::move(passed)); }
  void synchronize() override { stream_.synchronize(); }

protected:
  virtual std::span<float> row_of(const activations& rows, int row) const = 0;

  void reserve_for(const step_limits& limits) {
    exchange_.reserve(limits);
    drawn_.resize(limits.samples);
  }

  token_id token_of(int row) const { return step_.tokens[row] < 0 ? drawn_[~step_.tokens[row]] : step_.tokens[row]; }

  // The step that is running. Only operations touch these.
  step_inputs step_;
  row_counts counts_;
  std::vector<token_id> drawn_;  ///< By the last `sample`.

  stream stream_;

private:
  struct row_finder {
    const host_backend& device;
    const activations& rows;

    std::span<float> operator()(int row) const { return device.row_of(rows, row); }
  };

  row_finder row_finder_of(const activations& rows) const { return {*this, rows}; }

  exchange exchange_;
};

}  // namespace dynamo::host
