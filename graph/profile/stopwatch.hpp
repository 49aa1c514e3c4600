#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "actors/gateway/dispatcher.hpp"
#include "engine/timing/work.hpp"

namespace dynamo::profiling {

using prompt = std::vector<token_id>;

/// Times a graph of one worker by when its tokens reach the gateway, so it needs to know nothing of the engine.
class stopwatch {
public:
  /// The most steps that `time_steps` lets a sequence take once all have begun.
  static constexpr int most_steps = 48;

  /// `model` is a key.
  stopwatch(std::shared_ptr<dispatcher> graph, std::string model, int context_tokens);

  absl::StatusOr<double> time_first_token(const prompt& tokens);

  /// The mean step of these prompts' streams while all of them run. kOutOfRange if one ends before they all do.
  absl::StatusOr<timed_step> time_steps(std::span<const prompt> prompts);

private:
  struct lap;
  absl::StatusOr<std::shared_ptr<const lap>> run(std::span<const prompt> prompts, bool times_steps);

  std::shared_ptr<dispatcher> graph_;
  std::string model_;
  int context_tokens_;
  sequence_id last_id_ = 0;
};

}  // namespace dynamo::profiling
