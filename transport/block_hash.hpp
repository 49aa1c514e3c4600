#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "base/types.hpp"

namespace dynamo {

/// The identity of a full KV block: a hash of its tokens and of everything before them.
struct block_hash {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  friend bool operator==(const block_hash&, const block_hash&) = default;

  template <class State>
  friend State AbslHashValue(State state, const block_hash& hash) {  // NOLINT(readability-identifier-naming)
    return State::combine(std::move(state), hash.low);
  }
};

/// The parent of a sequence's first block.
block_hash root_hash(std::string_view model_revision, std::string_view cache_salt);

block_hash child_hash(const block_hash& parent, std::span<const token_id> tokens);

/// For a chain of texts, which is not one of blocks.
block_hash text_hash(const block_hash& parent, std::string_view text);

}  // namespace dynamo
