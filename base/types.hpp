#pragma once

#include <chrono>
#include <cstdint>

namespace dynamo {

using token_id = std::int32_t;

/// Stands for a token of which an external engine has given only the text.
inline constexpr token_id nameless_token = -1;

/// Index of a block in one worker's KV pool.
using block_id = std::int32_t;

/// Names one life of one replica. Random, below 2^53 so that JSON readers keep it exact, and never 0.
using replica_id = std::uint64_t;

/// Names one attempt at generating one choice of a request. Random, and never 0.
using sequence_id = std::uint64_t;

using time_point = std::chrono::steady_clock::time_point;

inline double to_milliseconds(time_point::duration duration) {
  return std::chrono::duration<double, std::milli>{duration}.count();
}

inline double to_seconds(time_point::duration duration) {
  return std::chrono::duration<double>{duration}.count();
}

inline time_point::duration from_seconds(double seconds) {
  return std::chrono::duration_cast<time_point::duration>(std::chrono::duration<double>{seconds});
}

/// A fresh id for a replica or a sequence. Thread-safe.
std::uint64_t random_id();

}  // namespace dynamo
