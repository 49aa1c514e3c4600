#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "engine/model/shard.hpp"
#include "engine/ranks/leader.hpp"
#include "engine/scheduler/scheduler.hpp"
#include "tiny_model.hpp"

namespace dynamo::test {

/// A tiny model behind a scheduler. Its ranks are threads, which talk through UCX or NCCL as processes would.
class served_model {
public:
  using answers = std::map<sequence_id, std::vector<pb::Token>>;

  /// On GPUs, rank r takes GPU r.
  served_model(const tiny_model& model, const model_shard& shard, const executor_options& options,
               bool speculates = false);
  ~served_model();

  executor& device() const { return *ranks_.device; }
  scheduler& engine() const { return *engine_; }

  /// Runs to the end of all the sequences. `meanwhile` is called while each step is in flight.
  answers serve(
      const std::vector<pb::Sequence>& sequences, bool plans_ahead = false,
      const std::function<void()>& meanwhile = [] {});

  /// Of the 20 highest logprobs at each of the model's positions, from what transformers computes.
  float largest_error();

  int steps_planned_ahead = 0;

private:
  tiny_model model_;
  scratch_folder folder_;
  std::vector<std::jthread> followers_;
  led_ranks ranks_;
  std::unique_ptr<scheduler> engine_;
  std::vector<std::shared_ptr<rank_group>> groups_;
};

std::map<sequence_id, std::vector<token_id>> tokens_of(const served_model::answers& answers);

}  // namespace dynamo::test
