#include "graph/sim/summary.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace dynamo::sim {
namespace {

/// By nearest rank.
percentiles milliseconds_of(std::vector<float>& seconds) {
  if (seconds.empty())
    return {};
  std::ranges::sort(seconds);
  const auto count = static_cast<double>(seconds.size());
  const auto at = [&](double share) {
    return 1000.0 * seconds[static_cast<std::size_t>(std::ceil(share * count)) - 1];
  };
  return {.mean = 1000 * std::accumulate(seconds.begin(), seconds.end(), 0.0) / count,
          .p50 = at(0.5),
          .p90 = at(0.9),
          .p99 = at(0.99),
          .max = at(1)};
}

}  // namespace

summary summarize(std::span<const request_outcome> requests) {
  summary sum{.requests = requests.size()};
  std::vector<float> ttfts;
  std::vector<float> itls;
  double met = 0;
  double cached = 0;
  for (const auto& request : requests) {
    met += request.met_slo ? 1 : 0;
    sum.refused += request.how == request_outcome::end::refused ? 1 : 0;
    sum.failed += request.how == request_outcome::end::failed ? 1 : 0;
    sum.starved += has_starved(request) ? 1 : 0;
    sum.failovers += request.failovers;
    if (request.how != request_outcome::end::served)
      continue;
    ++sum.served;
    sum.input_tokens += request.input_tokens;
    sum.output_tokens += request.output_tokens;
    cached += request.cached_tokens;
    ttfts.push_back(request.ttft);
    if (request.output_tokens > 1)
      itls.push_back(request.itl);
  }
  sum.attainment = met / std::max(static_cast<double>(requests.size()), 1.0);
  sum.hit_rate = cached / std::max(sum.input_tokens, 1.0);
  sum.ttft_ms = milliseconds_of(ttfts);
  sum.itl_ms = milliseconds_of(itls);
  return sum;
}

}  // namespace dynamo::sim
