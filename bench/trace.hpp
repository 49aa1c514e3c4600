/// Request traces as tokens and blocks, and the block events of workers that serve them.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "base/status.hpp"
#include "graph/sim/trace.hpp"
#include "transport/block_hash.hpp"

namespace dynamo::bench {

inline constexpr std::size_t block_tokens = 16;

/// The `main` of a program whose one argument is a trace.
int run_on_trace(int argc, char** argv, absl::Status (*run)(const sim::trace&));

std::vector<token_id> prompt_of(const sim::trace& trace, std::size_t index);

/// The hashes of the full blocks.
std::vector<block_hash> chain_of(block_hash parent, std::span<const token_id> tokens);

/// One worker's cache. It evicts the blocks used longest ago, and of one sequence the last block first.
class lru_cache {
public:
  explicit lru_cache(std::size_t capacity) : capacity_{capacity} {}

  struct change {
    std::size_t hits = 0;  ///< Leading blocks that were cached. The rest are stored.
    std::vector<block_hash> evicted;
  };

  /// For a chain that is no longer than the capacity.
  change use(std::span<const block_hash> chain);

private:
  std::size_t capacity_;
  std::list<block_hash> order_;  // The next to go is first.
  absl::flat_hash_map<block_hash, std::list<block_hash>::iterator> places_;
};

/// One request and what it does to the cache of its worker.
struct served_request {
  std::uint32_t worker = 0;
  std::vector<block_hash> blocks;  ///< Those of the prompt, then those that generation fills.
  std::size_t prompt_blocks = 0;
  lru_cache::change cache;

  std::span<const block_hash> prompt() const { return std::span{blocks}.first(prompt_blocks); }

  /// Tells an index as a worker would: the evictions, the prompt in chunks of 512 tokens, then block after block.
  template <class Index>
  void report(Index& index) const {
    index.remove(worker, cache.evicted);
    for (auto next = cache.hits; next < blocks.size();) {
      const auto count = next < prompt_blocks ? std::min(512 / block_tokens, prompt_blocks - next) : 1;
      index.store(worker, std::span{blocks}.subspan(next, count));
      next += count;
    }
  }
};

/// Three in four later turns of a conversation go where the last one went, and all else to a seeded random worker.
/// A sequence is cut to the size of a cache.
std::vector<served_request> serve(const sim::trace& trace, std::uint32_t workers, std::size_t cache_blocks);

}  // namespace dynamo::bench
