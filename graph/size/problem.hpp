/// What `size` is asked: a model, devices, a load and targets.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.hpp"
#include "engine/timing/roofline.hpp"
#include "engine/timing/worker_timing.hpp"
#include "graph/sim/trace.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo::sizing {

/// What an engine can do, so that no graph is written which it could not run.
struct engine_abilities {
  std::string_view name;
  pb::Engine kind = pb::SIM;
  bool has_pipelines = false;
  bool is_real = false;  ///< It computes the model, so it needs all of its files.
  int least_block = 0;   ///< The range of `block_size` that suits it.
  int most_block = 0;
  std::string_view placement;
  std::string_view caveat;  ///< For whoever starts the graph.
};

/// Refuses, by name, the engines that this version lacks.
absl::StatusOr<engine_abilities> find_engine(const std::string& name);

/// A load in the few figures that the estimate works from. All count tokens.
struct workload {
  double input = 1;  ///< These two are means.
  double output = 1;
  double computed = 1;          ///< Of a mean prompt, those that no earlier prompt shares.
  double prompt_position = 0;   ///< The mean position of a computed token.
  double stream_length = 1;     ///< The mean length of a sequence that gains a token.
  double long_computed = 1;     ///< The most that a prompt computes, but for the share that may miss the targets.
  double longest_computed = 1;  ///< Without that exception.
  double longest = 2;           ///< Prompt and output together.
  double too_long_share = 0;  ///< Of the requests, those that the model's context cannot hold. They count nowhere else.
};

/// The user's words, with numbers read but nothing looked up.
struct question {
  std::string model;
  std::string gpu;     ///< May be empty if there is a profile.
  std::string engine;  ///< Empty for the one that suits the device.
  std::string profile;
  std::string weight_dtype;
  std::string kv_dtype = "f16";
  std::uint64_t kv_cache_bytes = 0;  ///< Of each replica, or 0 for the default.
  std::uint32_t gpus = 8;
  std::uint32_t input_tokens = 4000;  ///< These two apply if there is no trace.
  std::uint32_t output_tokens = 1000;
  std::optional<sim::trace> trace;
  pb::Slo slo;
};

struct problem {
  engine_abilities engine;
  engine_abilities timed_engine;  ///< The simulator knows a GPU only as that of a sim worker.
  hardware gpu;
  int gpus = 1;  ///< The most that may be used. A worker on a CPU counts as one.
  bool is_parallel = false;

  std::string model_name;
  model_shape model;         ///< A real engine's on a CPU has only its name and context length.
  std::string model_source;  ///< These two are a real engine's.
  std::filesystem::path model_folder;
  pb::WorkerSettings worker;  ///< What all candidates have in common.

  workload load;
  std::optional<sim::trace> trace;
  pb::Slo slo;

  absl::StatusOr<worker_timing> timing_of(const parallel_layout& layout) const;

  /// "GPU", or "worker" where there is none.
  std::string_view unit() const { return gpu.name == generic_cpu().name ? "worker" : "GPU"; }

  /// Such as "8 h200 GPUs".
  std::string devices_text(int count) const;
};

/// Finds the model, of which it downloads config.json at most. Mistakes in the question are kInvalidArgument, and a
/// load that the model's context cannot hold is kOutOfRange.
absl::StatusOr<problem> pose(question asked);

}  // namespace dynamo::sizing
