#include "kernels/reference/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/sampling_rules.hpp"

namespace dynamo::reference {
namespace {

using floats = std::vector<float>;

std::vector<token_id> rank_tokens(const floats& logits) {
  std::vector<token_id> ranked(logits.size());
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::stable_sort(ranked, std::greater{}, [&](token_id token) { return logits[token]; });
  return ranked;
}

token_id draw(const floats& logits, const sample_request& request) {
  auto kept = rank_tokens(logits);
  if (!(request.temperature > 0))
    return kept.front();
  const double highest = logits[kept.front()];
  const auto weight = [&](token_id token) { return std::exp((logits[token] - highest) / request.temperature); };
  const auto total_weight = [&] {
    return std::accumulate(kept.begin(), kept.end(), 0.0, [&](double sum, token_id id) { return sum + weight(id); });
  };

  std::erase_if(kept, [&](token_id token) { return !(weight(token) > 0); });
  if (request.top_k > 0 && request.top_k < std::ssize(kept))
    kept.resize(request.top_k);
  if (request.top_p < 1) {
    std::size_t count = 0;
    for (double lacking = request.top_p * total_weight(); count == 0 || (lacking > 0 && count < kept.size()); ++count)
      lacking -= weight(kept[count]);
    kept.resize(count);
  }
  std::erase_if(kept, [&](token_id token) { return weight(token) < std::min(request.min_p, 1.0F); });

  std::ranges::sort(kept);
  double point = sampling::uniform_draw(request.seed, request.position) * total_weight();
  for (const token_id token : kept) {
    point -= weight(token);
    if (point < 0)
      return token;
  }
  return kept.back();
}

}  // namespace

sample_result sample_row(floats logits, const sample_request& request, const step_inputs& step) {
  std::ranges::transform(logits, logits.begin(), sampling::clean);
  auto allowed = logits;
  for (const auto& edit : step.edits.subspan(request.first_edit, request.edit_count))
    allowed[edit.token] = sampling::edited(allowed[edit.token], edit);
  for (std::size_t token = 0; request.first_mask_word >= 0 && token < allowed.size(); ++token)
    if ((step.masks[request.first_mask_word + token / 32] >> token % 32 & 1U) == 0)
      allowed[token] = sampling::banned;

  const auto ranked = rank_tokens(logits);
  sample_result result;
  result.chosen.token = std::ranges::max(allowed) == sampling::banned ? ranked.front() : draw(allowed, request);
  if (request.top_logprobs < 0)
    return result;

  const float highest = logits[ranked.front()];
  double total = 0;
  for (const double logit : logits)
    total += std::exp(logit - highest);
  const auto with_logprob = [&](token_id token) {
    return token_logprob{token, sampling::logprob(logits[token], highest, std::log(total))};
  };
  result.chosen = with_logprob(result.chosen.token);
  result.alternative_count = std::min({request.top_logprobs, max_top_logprobs, static_cast<int>(ranked.size())});
  std::transform(ranked.begin(), ranked.begin() + result.alternative_count, result.alternatives.begin(), with_logprob);
  return result;
}

}  // namespace dynamo::reference
