#pragma once

#include <algorithm>

#include "engine/kv/block_chain.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// What the gateway has worked out of a prompt's chain. Empty unless it did so for this root and block size.
inline block_chain known_hashes(const pb::Sequence& sequence, const block_hash& root, std::size_t block_size) {
  const auto& known = sequence.known_hashes();
  if (known.root() != root.low || known.block_size() != block_size || known.hashes().empty() ||
      sequence.prompt().empty())
    return {};
  block_chain chain(
      std::min(known.hashes().size() / sizeof(block_hash), (sequence.prompt().size() - std::size_t{1}) / block_size));
  std::copy_n(known.hashes().begin(), chain.size() * sizeof(block_hash), reinterpret_cast<char*>(chain.data()));
  return chain;
}

}  // namespace dynamo
