#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/status.hpp"
#include "engine/timing/work.hpp"

namespace dynamo {

/// What has been measured of one worker.
struct timing_profile {
  std::string description;  ///< Of what was measured, for people.
  step_costs costs;
  double request_seconds = 0;      ///< What serving adds to a first token outside the steps.
  double start_seconds = 0;        ///< From launch to ready, or 0 if that is not known.
  double transfer_rate = 0;        ///< Bytes of KV a second from another replica, or 0 likewise.
  double threads = 0;              ///< That a worker on a CPU had, or 0 likewise.
  double image_token_seconds = 0;  ///< In the vision tower, or 0 if the model has none.
};

/// Errors name the field, but not the file.
absl::StatusOr<timing_profile> parse_profile(std::string_view json_text);

/// Indented JSON, with its version and a final line break.
std::string format_profile(const timing_profile& profile);

/// The time to the first token of a prompt that had the worker to itself, as a client saw it.
struct timed_prompt {
  double tokens = 0;
  double seconds = 0;
  double steps = 1;  ///< That computed it.
};

/// The `costs` and `request_seconds`, none negative, with the least squared relative error. Without `prompts`,
/// `request_seconds` is 0. Fails unless both streams and prompts have been timed.
absl::StatusOr<timing_profile> fit_profile(std::span<const timed_step> steps,
                                           std::span<const timed_prompt> prompts = {});

}  // namespace dynamo
