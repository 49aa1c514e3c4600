#include "engine/model/shard.hpp"

#include <algorithm>

#include "engine/timing/roofline.hpp"

namespace dynamo {

std::string describe(const model_shard& shard) {
  return fmt::format("rank {} of {}", shard.rank,
                     describe(parallel_layout{.tensor = shard.tensor, .expert = shard.expert, .data = shard.data}));
}

absl::Status check_shard(const model_config& config, const model_shard& shard) {
  model_shape shape{.name = "the model", .layers = config.layers, .heads = config.heads, .kv_heads = config.kv_heads};
  int narrowest = std::min(config.vocab_size, config.intermediate_size);
  if (const auto& mixture = config.mixture) {
    shape.experts = {.layers = 1, .count = mixture->choice.experts, .size = mixture->size};
    narrowest = std::min(narrowest, mixture->shared_size > 0 ? mixture->shared_size : narrowest);
  }
  DYNAMO_RETURN_IF_ERROR(check_layout(shape, {.tensor = shard.tensor, .expert = shard.expert, .data = shard.data}));
  if (shard.tensor > narrowest)
    return invalid("tensor_parallel {} is more than the {} rows of a matrix of the model", shard.tensor, narrowest);
  return shard.rank >= 0 && shard.rank < shard.ranks() ? absl::OkStatus() : invalid("there is no {}", describe(shard));
}

attention_shape attention_of(const model_config& config, const model_shard& shard) {
  const int heads = shard.of(config.heads).count;
  if (const auto& latent = config.latent)
    return {heads, 1, latent->kv_rank + latent->rope_size, latent->kv_rank, latent->score_scale};
  return {heads, shard.of(config.kv_heads).count, config.head_size};
}

step_limits limits_of(const model_config& config, const model_shard& shard, int tokens, int sequences) {
  return {.tokens = tokens,
          .sequences = sequences,
          .samples = sequences,
          .context_length = config.context_length,
          .vocab_size = config.vocab_size,
          .attention = attention_of(config, shard),
          .hidden_size = config.hidden_size,
          .active_experts = config.mixture ? config.mixture->choice.active : 0,
          .expert_size = config.mixture ? shard.slice_of(config.mixture->size).count : 0,
          .ranks = shard.ranks()};
}

}  // namespace dynamo
