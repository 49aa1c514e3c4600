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

/// What real engines make of a datasheet. The defaults are what `timing_bench` fits to H100s and H200s.
struct efficiencies {
  double memory = 0.86;             ///< These three are shares of the peak.
  double quantized_compute = 0.46;  ///< Of matrices in fp8 or fp4.
  double link = 0.88;
  double kernel_seconds = 4.3e-6;   ///< For each kernel, however little it does.
  double hop_seconds = 4.9e-6;      ///< For each doubling of the devices in a collective.
  double stream_seconds = 2.95e-5;  ///< Sampling and bookkeeping, for each stream in a step.
};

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
  static absl::StatusOr<roofline> make(const deployment& replica, const efficiencies& achieved = {});

  const deployment& replica() const { return replica_; }

  double weight_bytes_per_gpu() const { return weight_bytes_per_gpu_; }

  /// What the replica's memory holds beside the weights.
  std::uint64_t kv_tokens() const { return kv_tokens_; }

  /// For the work of the whole replica.
  double step_seconds(const step_work& work) const;

  /// Bytes of one copy of the KV that the replica moves in a second, if each device has a link of this bandwidth.
  double kv_rate(double bandwidth) const { return bandwidth * kv_lanes_; }

private:
  /// Seconds to read an operation's bytes, and to compute it, each for some unit of work.
  struct operation {
    double reading = 0;
    double computing = 0;

    double seconds(double units_read, double units_computed) const;
  };

  void price_computation(const efficiencies& achieved);
  void price_communication(const efficiencies& achieved);
  double busiest_expert_share(double tokens) const;

  deployment replica_;
  double weight_bytes_per_gpu_ = 0;
  std::uint64_t kv_tokens_ = 0;
  double kv_lanes_ = 0;

  // These are for a pass through all layers, on one device of each stage.
  double fixed_seconds_ = 0;
  double stream_seconds_ = 0;
  double exchange_seconds_ = 0;  // For a token of the device's group.
  operation matrices_;           // All of them are read, and a token of the group is computed.
  operation output_;
  operation experts_;    // The same, for a token of any group.
  operation attention_;  // For a stream and a position that it sees.
  double prompt_attention_seconds_ = 0;
  double windowed_share_ = 0;
  double expert_spread_ = 0;
};

struct worker_timing;

/// What `timing_of` gives a simulated worker that has this `gpu`, model and layout, and no other keys.
worker_timing timing_of(const roofline& model);

}  // namespace dynamo
