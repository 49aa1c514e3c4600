#include "actors/planner/forecast.hpp"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>

namespace dynamo {
namespace {

constexpr std::size_t seconds_kept = 180;
constexpr std::size_t shortest_run = 3;     // Anything briefer is a burst, not a new level.
constexpr std::size_t shortest_trend = 20;  // Seconds.
constexpr std::size_t burst_seconds = 4;
constexpr double jump_evidence = 20;  // In variances. Noise alone seldom gains so much from a jump.
constexpr double trend_evidence = 2;

using series = std::span<const double>;

double square(double value) {
  return value * value;
}

double sum_of(series samples) {
  return std::accumulate(samples.begin(), samples.end(), 0.0);
}

struct line {
  double mean = 0;
  double slope = 0;
  double gain = 0;  // The squared error that the slope explains.

  double at(double position, double count) const { return mean + slope * (position - (count - 1) / 2); }
};

line line_through(series samples) {
  const auto count = static_cast<double>(samples.size());
  line fit{.mean = sum_of(samples) / count};
  if (samples.size() < shortest_trend)
    return fit;
  double moment = 0;
  for (double position = -(count - 1) / 2; const double sample : samples)
    moment += position++ * sample;
  fit.slope = moment / (count * (square(count) - 1) / 12);
  fit.gain = fit.slope * moment;
  return fit;
}

/// From the differences of neighbours, which a jump or a trend hardly touches.
double noise_of(series samples) {
  double sum = 0;
  for (std::size_t index = 1; index < samples.size(); ++index)
    sum += square(samples[index] - samples[index - 1]);
  return sum / 2 / std::max(static_cast<double>(samples.size()) - 1, 1.0);
}

/// Binary segmentation: cuts wherever two levels explain the samples clearly better than a line does.
series since_last_jump(series samples) {
  while (true) {
    const auto count = static_cast<double>(samples.size());
    const auto fit = line_through(samples);
    double best_gain = fit.gain + jump_evidence * noise_of(samples);
    std::size_t cut = 0;
    double excess = 0;
    for (std::size_t before = 1; before + shortest_run <= samples.size(); ++before) {
      excess += samples[before - 1] - fit.mean;
      const auto length = static_cast<double>(before);
      if (const double gain = square(excess) * count / (length * (count - length)); gain > best_gain) {
        best_gain = gain;
        cut = before;
      }
    }
    if (cut == 0)
      return samples;
    samples = samples.subspan(cut);
  }
}

/// Of sums over a few seconds, which show bursts that outlast a sample.
double variance_around(const line& fit, series samples) {
  const auto count = static_cast<double>(samples.size());
  double sum = 0;
  for (std::size_t first = 0; first + burst_seconds <= samples.size(); ++first) {
    const double middle = static_cast<double>(first) + (burst_seconds - 1) / 2.0;
    sum += square(sum_of(samples.subspan(first, burst_seconds)) - burst_seconds * fit.at(middle, count));
  }
  return sum / burst_seconds / (count - burst_seconds + 1);
}

}  // namespace

void forecast::add(double rate) {
  if (samples_.size() == seconds_kept)
    samples_.erase(samples_.begin());
  samples_.push_back(rate);

  const auto run = since_last_jump(samples_);
  auto fit = line_through(run);
  if (run.size() >= shortest_trend) {
    variance_ = variance_around(fit, run);
    dispersion_ = fit.mean > 0 ? std::optional{variance_ / fit.mean} : std::nullopt;
  } else {
    variance_ = dispersion_ ? *dispersion_ * fit.mean : noise_of(run);
  }
  if (fit.gain > 0)
    fit.slope *= std::max(1 - trend_evidence * variance_ / fit.gain, 0.0);
  span_ = static_cast<double>(run.size());
  level_ = std::max(fit.at(span_ - 1, span_), 0.0);
  trend_ = fit.slope;
}

double forecast::peak_within(double seconds) const {
  return level_ + std::max(trend_, 0.0) * std::min(seconds, span_);
}

}  // namespace dynamo
