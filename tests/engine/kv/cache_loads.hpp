/// Loads for a KV cache, and their replay through the pool, the tables and a policy, as a scheduler drives them.
#pragma once

#include <cstdint>
#include <vector>

#include "base/types.hpp"
#include "engine/kv/eviction/eviction_policy.hpp"

namespace dynamo::test {

/// The fewest tokens with which a block can be partial.
inline constexpr int replay_block_size = 2;

/// One number stands for the content of a block. A prompt also ends in a partial block, which is never cached.
struct cache_request {
  double arrival = 0;  ///< In seconds.
  std::vector<token_id> prompt;
  std::vector<token_id> output;
  double partial_block = 0.5;
  double duration = 0;  ///< How long it holds its blocks.
};

/// In order of arrival.
using cache_load = std::vector<cache_request>;

double prompt_blocks(const cache_load& load);

/// The share of the prompts that the cache serves. A request that does not fit is a miss.
double hit_rate(const cache_load& load, eviction_policy& policy, int total_blocks);

/// Each prompt repeats an earlier one with a chance that depends only on how recent that is. LRU is the best policy.
cache_load recency_load(int requests, std::uint32_t seed);

/// One-off questions after system prompts of Zipf-distributed popularity.
cache_load zipf_load(int requests, std::uint32_t seed);

/// Bursts of different questions on one document.
cache_load document_load(int requests, std::uint32_t seed);

/// Agents that call tools for a few seconds between turns, among four times as many one-off prompts.
cache_load agent_load(int requests, std::uint32_t seed);

/// A hundred agents that take turns in a fixed order, which is the worst case for LRU.
cache_load round_robin_load(int requests, std::uint32_t seed);

/// Chats with a common system prompt and long replies, which the next turn may or may not repeat.
cache_load chat_load(int requests, bool repeats_output, std::uint32_t seed);

cache_load sped_up(cache_load load, double factor);

/// The second load after the first, with no block in common.
cache_load followed_by(cache_load first, const cache_load& second);

}  // namespace dynamo::test
