#pragma once

#include <string>

#include "base/index_range.hpp"
#include "engine/model/config.hpp"
#include "kernels/step.hpp"

namespace dynamo {

/// One rank's part of a model. Each of `data` groups of `tensor` ranks attends to its own sequences, and divides heads,
/// feed-forward layers and the vocabulary among its members. The experts are dealt into `expert` sets, and each set is
/// sliced over an equal run of all the ranks.
struct model_shard {
  int tensor = 1;
  int data = 1;
  int expert = 1;
  int rank = 0;

  bool operator==(const model_shard&) const = default;

  int ranks() const { return tensor * data; }
  int group() const { return rank / tensor; }
  int member() const { return rank % tensor; }

  /// Of things that a group divides.
  index_range of(int total) const { return share_of(total, member(), tensor); }

  index_range experts_of(int total) const { return share_of(total, rank / slices(), expert); }
  index_range slice_of(int expert_size) const { return share_of(expert_size, rank % slices(), slices()); }

private:
  int slices() const { return ranks() / expert; }
};

/// Such as "rank 1 of tp2 dp2 ep4".
std::string describe(const model_shard& shard);

/// Says why a model cannot be divided so.
absl::Status check_shard(const model_config& config, const model_shard& shard);

attention_shape attention_of(const model_config& config, const model_shard& shard);

/// Of steps with up to that many tokens, and that many sequences and samples.
step_limits limits_of(const model_config& config, const model_shard& shard, int tokens, int sequences);

}  // namespace dynamo
