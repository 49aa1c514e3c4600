/// What routers and workers agree on when they choose an encoder.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/scramble.hpp"
#include "transport/block_hash.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// Whether the encoder's embeddings are the ones that the worker's own weights would give.
inline bool can_supply(const pb::Replica& encoder, const pb::Replica& worker) {
  return encoder.model() == worker.model() && encoder.kv_format().weights() == worker.kv_format().weights();
}

inline std::uint64_t image_digest(std::string_view key, std::string_view cache_salt) {
  return root_hash(key, cache_salt).low;
}

/// Among encoders that are otherwise equal, an image goes to the one for which this is least.
inline std::uint64_t encoder_distance(std::uint64_t digest, replica_id encoder) {
  return scramble(digest ^ scramble(encoder));
}

}  // namespace dynamo
