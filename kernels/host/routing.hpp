#pragma once

#include <span>

#include "kernels/expert_choice.hpp"

namespace dynamo::host {

/// Fills `chosen` for one token, the first in rank first. `bias` may be null.
void choose_experts(const expert_choice& rule, const float* logits, const float* bias, std::span<chosen_expert> chosen);

}  // namespace dynamo::host
