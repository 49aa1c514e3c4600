#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "actors/planner/sizing_policy.hpp"
#include "engine/timing/slo.hpp"

namespace dynamo {
namespace {

constexpr int interval_seconds = 180;

/// ARIMA(1,1,0), fitted by least squares.
class next_value {
public:
  double after(double value) {
    const double change = last_ ? value - *last_ : 0;
    products_ += change * last_change_;
    squares_ += last_change_ * last_change_;
    last_ = value;
    last_change_ = change;
    const double carried = ++seen_ >= least_seen && squares_ > 0 ? std::clamp(products_ / squares_, -1.0, 1.0) : 0;
    return std::max(value + carried * change, 0.0);
  }

private:
  static constexpr int least_seen = 5;

  std::optional<double> last_;
  double last_change_ = 0;
  double products_ = 0;
  double squares_ = 0;
  int seen_ = 0;
};

/// NVIDIA Dynamo's throughput formulas. The workers' measured costs stand in for its profile.
class dynamo_policy final : public sizing_policy {
public:
  void observe(const model_rates& traffic, const pool_watch& pool, const pb::Slo& slo) override {
    slo_ = slo;
    ++seconds_;
    add_counts(model_, traffic.counts);
    for (const auto& [node, each] : traffic.pools) {
      add_counts(model_, each.counts);
      if (node == pool.spec().node)
        add_counts(own_, each.counts);
    }
  }

  std::optional<pool_need> need(const pool_watch& pool) override {
    if (seconds_ < interval_seconds)
      return std::nullopt;
    auto result = model_.requests() < 0.5 ? std::optional{pool_need{.numbers = "no requests"}} : formula(pool);
    seconds_ = 0;
    model_.Clear();
    own_.Clear();
    return result;
  }

private:
  std::optional<pool_need> formula(const pool_watch& pool) {
    if (!pool.costs() || model_.ended() < 0.5)
      return std::nullopt;
    const auto& costs = *pool.costs();
    const double seen_isl = model_.prompt_tokens() / model_.requests();
    const double seen_osl = model_.ended_tokens() / model_.ended();
    const double rate = rate_.after(model_.requests() / seconds_);
    const double isl = isl_.after(seen_isl);
    const double osl = osl_.after(seen_osl);

    const auto ttft_of = [&](double tokens) {
      step_work prompt;
      prompt.add_prompt(0, tokens);
      return costs.of_prompts(prompt) + costs.step * std::ceil(tokens / pool.spec().chunk_tokens);
    };
    double prefill = 0;
    double prefill_correction = 1;
    if (own_.prompts() > 0) {
      prefill_correction = own_.ttft_seconds() / own_.prompts() / ttft_of(seen_isl);
      prefill = rate * own_.prompts() / model_.prompts() * ttft_of(isl) * std::min(prefill_correction, 1.0);
    }

    double decode = 0;
    double decode_correction = 1;
    if (own_.timed_streams() > 0) {
      const auto itl_of = [&](double streams, double context) {
        return costs.of({.streams = streams, .stream_context = streams * context});
      };
      const double seen_itl = own_.itl_seconds() / own_.timed_streams();
      const double concurrency = own_.timed_streams() / seconds_ * seen_osl * seen_itl / std::max(pool.ready(), 1U);
      decode_correction = seen_itl / itl_of(concurrency, seen_isl + seen_osl / 2);
      const double context = isl + osl / 2;
      const double fitting = (itl_limit(slo_) / decode_correction - costs.step) / (itl_of(1, context) - costs.step);
      const double streams = std::min(std::max(1.0, fitting), pool.room_for(context));
      decode = rate * own_.timed_streams() / model_.timed_streams() * osl / (streams / itl_of(streams, context));
    }
    return pool_need{prefill + decode,
                     fmt::format("{:.3g} requests/s of {:.0f} tokens in and {:.0f} out, corrections {:.2f} and {:.2f}",
                                 rate, isl, osl, prefill_correction, decode_correction)};
  }

  pb::Slo slo_;
  int seconds_ = 0;
  pb::TrafficCounts model_;  // These two are of this interval. The first includes all of the model's pools.
  pb::TrafficCounts own_;
  next_value rate_;
  next_value isl_;
  next_value osl_;
};

}  // namespace

std::unique_ptr<sizing_policy> make_dynamo_policy() {
  return std::make_unique<dynamo_policy>();
}

}  // namespace dynamo
