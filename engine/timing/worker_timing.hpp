#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "base/status.hpp"
#include "engine/timing/work.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

using step_timer = std::function<double(const step_work&)>;

/// How long one replica takes over its work, and how much it holds, as far as that is known without running it.
struct worker_timing {
  std::string description;      ///< Where the figures come from, for people.
  bool is_of_a_device = false;  ///< They come from a roofline or a profile, and not from `sim_step` and the rates.
  bool is_a_guess = false;      ///< The worker is real, and nothing has been measured of it.
  int gpus = 1;                 ///< A worker without any counts as one.

  step_timer step_seconds;
  double request_seconds = 0;  ///< What serving adds to a first token outside the steps. The device is free meanwhile.
  double start_seconds = 0;    ///< From launch to ready.

  double image_token_seconds = 1e-4;  ///< In the vision tower. These two defaults are for a model that has none.
  int embedding_width = 2048;
  int tile_tokens = 0;  ///< 0 if the tower takes an image whole.

  int context_length = 0;
  int vocab_size = 0;                ///< 0 if the worker has no model.
  std::uint64_t kv_token_bytes = 0;  ///< These two are over all of its devices.
  std::uint64_t kv_bytes = 0;

  double peer_rate = 0;  ///< Bytes a second, from another replica. The next three are to and from its tiers.
  double host_rate = 0;
  double disk_rate = 0;
  double object_rate = 0;

  /// To the first token of a prompt that has the worker to itself and is computed in one step.
  double unloaded_prefill_seconds(double tokens) const {
    step_work prompt;
    prompt.add_prompt(0, tokens);
    return request_seconds + step_seconds(prompt);
  }
};

/// For a worker of any engine. `model_folder` holds its model's config.json, or is empty if it has no model. An encoder
/// has no steps and no KV.
absl::StatusOr<worker_timing> timing_of(const pb::WorkerSettings& settings, const std::filesystem::path& model_folder,
                                        pb::Role role = pb::DECODE);

}  // namespace dynamo
