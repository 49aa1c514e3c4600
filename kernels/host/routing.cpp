#include "kernels/host/routing.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

namespace dynamo::host {
namespace {

using expert_values = std::array<float, max_experts>;

float as_rank(float value) {
  return std::isnan(value) ? -std::numeric_limits<float>::infinity() : value;
}

/// Brings the first `count` in rank to the front.
void put_first(std::span<int> indices, int count, const expert_values& ranks) {
  std::partial_sort(indices.begin(), indices.begin() + count, indices.end(),
                    [&](int a, int b) { return ranks[a] > ranks[b] || (ranks[a] == ranks[b] && a < b); });
}

}  // namespace

void choose_experts(const expert_choice& rule, const float* logits, const float* bias,
                    std::span<chosen_expert> chosen) {
  expert_values scores;
  const float highest = *std::max_element(logits, logits + rule.experts);
  for (int i = 0; i < rule.experts; ++i)
    scores[i] = rule.sigmoid ? 1 / (1 + std::exp(-logits[i])) : std::exp(logits[i] - highest);
  const float total = rule.sigmoid ? 1 : std::accumulate(scores.begin(), scores.begin() + rule.experts, 0.0F);
  expert_values ranks;
  for (int i = 0; i < rule.experts; ++i) {
    scores[i] /= total;
    ranks[i] = as_rank(scores[i] + (bias == nullptr ? 0 : bias[i]));
  }

  const int size = rule.experts / rule.groups;
  std::array<int, max_experts> candidates;
  std::array<int, max_experts> groups;
  expert_values group_ranks;
  for (int group = 0; group < rule.groups; ++group) {
    std::array<float, 2> best{};
    best.fill(-std::numeric_limits<float>::infinity());
    for (const float rank : std::span{ranks}.subspan(group * size, size))
      best = {std::max(best[0], rank), std::max(best[1], std::min(best[0], rank))};
    group_ranks[group] = as_rank(best[0] + (size > 1 ? best[1] : 0));
    groups[group] = group;
  }
  put_first(std::span{groups}.first(rule.groups), rule.active_groups, group_ranks);
  for (int place = 0; place < rule.active_groups; ++place)
    std::iota(&candidates[place * size], &candidates[place * size] + size, groups[place] * size);
  put_first(std::span{candidates}.first(rule.active_groups * size), rule.active, ranks);

  float chosen_total = 1e-20F;
  for (int place = 0; place < rule.active; ++place)
    chosen_total += scores[candidates[place]];
  for (int place = 0; place < rule.active; ++place)
    chosen[place] = {candidates[place], scores[candidates[place]] / (rule.normalized ? chosen_total : 1) * rule.scale};
}

}  // namespace dynamo::host
