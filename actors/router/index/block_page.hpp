#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "actors/router/index/worker_set.hpp"
#include "transport/block_hash.hpp"

namespace dynamo {

/// Block hashes in the order of their arrival, cut into runs that have the same holders. A block keeps its offset
/// however the runs split and merge. One with no holder is dead, and stays so.
class block_page {
public:
  static constexpr std::uint32_t capacity = 1024;

  struct run {
    std::uint32_t begin = 0;
    std::uint32_t end = 0;
    worker_set holders;
  };

  std::uint32_t size() const { return static_cast<std::uint32_t>(blocks_.size()); }
  std::uint32_t live() const { return live_; }
  std::span<const block_hash> blocks() const { return blocks_; }
  std::span<const run> runs() const { return runs_; }

  std::size_t run_at(std::uint32_t offset) const {
    return static_cast<std::size_t>(std::ranges::upper_bound(runs_, offset, {}, &run::end) - runs_.begin());
  }

  /// Prepares for `push` to be called from 1 to `most` times.
  void open_run(const worker_set& holders, std::size_t most);

  void push(const block_hash& block) {
    blocks_.push_back(block);
    ++runs_.back().end;
    ++live_;
  }

  /// Adds or removes the worker for the blocks from `begin` to `end` of one live run. True if they die of it.
  bool flip(std::size_t run_index, std::uint32_t begin, std::uint32_t end, std::uint32_t worker);

  std::size_t heap_bytes() const;

private:
  std::vector<block_hash> blocks_;
  std::vector<run> runs_;  // They cover `blocks_`, and neighbours differ in their holders.
  std::uint32_t live_ = 0;
};

}  // namespace dynamo
