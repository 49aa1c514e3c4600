/// Small things that the tiers share.
#pragma once

#include <functional>
#include <span>
#include <utility>

#include "engine/kv/block_chain.hpp"
#include "engine/kv/eviction/eviction_policy.hpp"
#include "engine/kv/transfer.hpp"

namespace dynamo {

/// The thread, and the clock, that a worker's tiers are run on.
struct home_thread {
  std::function<time_point()> now;
  std::function<void(std::function<void()>)> post;  ///< From any thread.
  std::function<void(time_point::duration, std::function<void()>)> post_after;

  /// A completion for a medium, which runs `then` here.
  block_medium::completion bring(block_medium::completion then) const {
    return [deliver = post, then = std::move(then)](transfer_result result) {
      deliver([then, result = std::move(result)] { then(result); });
    };
  }
};

/// Blocks that follow one another in a sequence.
struct chain_part {
  block_chain hashes;
  int first = 0;  ///< The place of the first in its sequence.
  block_use use;

  int size() const { return static_cast<int>(hashes.size()); }
  block_stamp stamp(int index) const { return {use, first + index}; }
  chain_part slice(int from, int count) const {
    return {{hashes.begin() + from, hashes.begin() + from + count}, first + from, use};
  }
};

/// How long a worker waits for a store or a peer to deliver that many bytes.
inline time_point::duration patience_for(std::size_t bytes) {
  constexpr std::size_t bytes_a_millisecond = 20'000;
  return std::chrono::seconds{1} + std::chrono::milliseconds{bytes / bytes_a_millisecond};
}

}  // namespace dynamo
