#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/executor.hpp"
#include "engine/model/decoder.hpp"
#include "engine/ranks/rank_group.hpp"
#include "kernels/gpu.hpp"

namespace dynamo {

/// A decoder on its device, with its KV pool and its ways to the other ranks, checked and ready for steps.
class placed_model {
public:
  /// What can be refused without the weights.
  static absl::Status check(const model_config& config, const model_shard& shard, const executor_options& options);

  /// `group` is null for a whole model. All its ranks must call this.
  static absl::StatusOr<std::unique_ptr<placed_model>> make(const packed_model& weights,
                                                            const executor_options& options, rank_group* group);

  placed_model() = default;
  placed_model(const placed_model&) = delete;
  placed_model& operator=(const placed_model&) = delete;

  /// Waits for the steps that have been fenced.
  ~placed_model();

  const std::string& description() const { return description_; }
  const step_limits& limits() const { return limits_; }
  backend& device() const { return *device_; }
  kv_pool& pool() const { return *pool_; }

  /// Queues the forward pass and the sampling.
  void queue(const step_inputs& step, std::span<sample_result> results);

private:
  absl::Status open_device(const packed_model& weights, const executor_options& options);
  absl::Status make_pool(const packed_model& weights, const executor_options& options, rank_group* group);
  void queue_afresh(const step_inputs& step, std::span<sample_result> results);
  absl::Status record_steps(rank_group* group);

  step_limits limits_;
  std::string description_;
  std::unique_ptr<backend> device_;
  gpu_backend* gpu_ = nullptr;  // The same, if it is one.
  rank_communicators ranks_;
  std::unique_ptr<decoder> decoder_;
  std::unique_ptr<kv_pool> pool_;
};

}  // namespace dynamo
