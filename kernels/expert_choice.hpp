#pragma once

#include <cstdint>

namespace dynamo {

inline constexpr int max_experts = 1024;
inline constexpr int max_active_experts = 32;

/// How a token chooses its experts from the router's logits.
///
/// 1. Scores are the logits' softmax, or each one's sigmoid. An expert ranks by its score plus its bias, and then by
///    lower index. NaN ranks last.
/// 2. The experts form `groups` equal runs, which rank by the sum of their best two. The first `active_groups` count.
/// 3. The first `active` of their experts are chosen. Each weighs its score, over the chosen ones' total if
///    `normalized`, times `scale`.
struct expert_choice {
  int experts = 0;
  int active = 0;
  int groups = 1;
  int active_groups = 1;
  bool sigmoid = false;
  bool normalized = false;
  float scale = 1;
};

struct chosen_expert {
  std::int32_t index = 0;
  float weight = 0;
};

}  // namespace dynamo
