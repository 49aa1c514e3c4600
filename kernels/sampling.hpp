#pragma once

#include <array>
#include <cstdint>

#include "base/types.hpp"

namespace dynamo {

inline constexpr int max_top_logprobs = 20;

/// Changes one logit before sampling: it is divided by `penalty` if positive and multiplied if not, then `bias` is
/// added. A bias of minus infinity bans the token.
struct logit_edit {
  token_id token = 0;
  float penalty = 1;
  float bias = 0;
};

/// How to draw one token. The order is edits and mask, temperature, top-k, top-p, min-p.
struct sample_request {
  std::int32_t row = 0;   ///< The batch token whose logits are sampled.
  float temperature = 0;  ///< 0 is greedy; the lowest id wins a tie.
  std::int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  std::uint64_t seed = 0;          ///< With `position`, the key of the random draw.
  std::int32_t position = 0;       ///< Of the token being drawn.
  std::int32_t top_logprobs = -1;  ///< Number of alternatives; -1 asks for no logprobs at all.
  std::int32_t first_edit = 0;     ///< Its range of the batch's edits, in which a token appears at most once.
  std::int32_t edit_count = 0;
  std::int32_t first_mask_word = -1;  ///< Start of its bit set of allowed tokens in the batch's masks; -1 allows all.
};

struct token_logprob {
  token_id token = 0;
  float logprob = 0;
};

/// Logprobs are the model's own, before edits and temperature.
struct sample_result {
  token_logprob chosen;
  std::array<token_logprob, max_top_logprobs> alternatives{};  ///< Most likely first.
  std::int32_t alternative_count = 0;
};

}  // namespace dynamo
