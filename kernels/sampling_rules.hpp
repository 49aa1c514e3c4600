#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/scramble.hpp"
#include "kernels/sampling.hpp"

/// What every back end's sampler does, so that a seed means the same on all of them:
///
/// 1. Logits are cleaned, then edited and masked. If that bans every token, the most likely one before it is chosen.
/// 2. Tokens rank by logit, and then by lower id. Without a positive temperature the first is chosen.
/// 3. A token weighs exp((logit - highest) / temperature).
/// 4. Top-k keeps the first k. Top-p keeps the fewest of those that have p of their weight, and at least one. Min-p
///    drops weights below p.
/// 5. The weights that are left are laid end to end in order of id, and `uniform_draw` picks a point along them.
namespace dynamo::sampling {

inline constexpr float banned = -std::numeric_limits<float>::infinity();

/// Stands for anything less likely, since JSON has no infinity. OpenAI's API uses the same number.
inline constexpr float lowest_logprob = -9999;

/// NaN is banned, and plus infinity is merely the highest.
constexpr float clean(float logit) {
  return logit > banned ? std::min(logit, std::numeric_limits<float>::max()) : banned;
}

constexpr float edited(float logit, const logit_edit& edit) {
  return clean((logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.bias);
}

/// `log_total` is the logarithm of the sum of exp(logit - highest).
constexpr float logprob(float logit, float highest, double log_total) {
  const double value = static_cast<double>(logit) - highest - log_total;
  return value > lowest_logprob ? static_cast<float>(value) : lowest_logprob;
}

/// In [0, 1): output number `position` of a SplitMix64 generator whose state starts as a hash of `seed`.
constexpr double uniform_draw(std::uint64_t seed, std::int32_t position) {
  constexpr std::uint64_t increment = 0x9E3779B97F4A7C15;
  const auto bits = scramble(scramble(seed + increment) + (static_cast<std::uint64_t>(position) + 1) * increment);
  return static_cast<double>(bits >> 11U) * 0x1p-53;
}

}  // namespace dynamo::sampling
