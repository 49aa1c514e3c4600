/// The time and memory that a model takes on some devices, from its shape and their datasheet.
#pragma once

#include <cstdint>
#include <string>

#include "base/status.hpp"
#include "engine/timing/hardware.hpp"
#include "engine/timing/model_shape.hpp"
#include "engine/timing/work.hpp"

namespace dynamo {

/// How one replica is spread. Each of `pipeline` stages has `data` groups of `tensor` devices, and each group attends
/// to its own sequences. A stage's experts are dealt into `expert` sets, and each set is sliced over an equal share of
/// all the stage's devices. So `expert` adds no devices, and must divide `tensor * data`.
struct parallel_layout {
  int tensor = 1;
  int pipeline = 1;
  int expert = 1;
  int data = 1;

  int gpus() const { return tensor * pipeline * data; }
  bool operator==(const parallel_layout&) const = default;
};

/// Such as "tp4 pp2", or "tp1".
std::string describe(const parallel_layout& layout);

/// Whether the model can be cut that way, whatever the device.
absl::Status check_layout(const model_shape& model, const parallel_layout& layout);

/// How many different experts of a layer some tokens are expected to choose, if all are equally popular.
double experts_touched(const model_shape& model, double tokens);

/// What real engines make of a datasheet.
struct efficiencies;

/// One replica.
struct deployment {
  model_shape model;
  hardware gpu;
  parallel_layout layout;
  number_format kv_format = number_format::bf16;
};

class roofline {
public:
  /// Fails with kInvalidArgument as `check_layout` does, and with kResourceExhausted if the weights leave no room for
  /// KV.
  static absl::StatusOr<roofline> make(const deployment& replica);

  const deployment& replica() const { return replica_; }

  double weight_bytes_per_gpu() const { return weight_bytes_per_gpu_; }

  /// What the replica's memory holds beside the weights.
  std::uint64_t kv_tokens() const { return kv_tokens_; }

  /// For the work of the whole replica.
  double step_seconds(const step_work& work) const;

private:
  deployment replica_;
  double weight_bytes_per_gpu_ = 0;
  std::uint64_t kv_tokens_ = 0;
};

struct worker_timing;

/// What `timing_of` gives a simulated worker that has this `gpu`, model and layout, and no other keys.
worker_timing timing_of(const roofline& model);

}  // namespace dynamo
