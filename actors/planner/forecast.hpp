#pragma once

#include <optional>
#include <vector>

namespace dynamo {

/// Follows a rate that is sampled once a second: a line through the last few minutes, or through what has come since
/// the rate last jumped.
class forecast {
public:
  void add(double rate);

  double level() const { return level_; }

  /// The highest rate to expect from now until so many seconds ahead.
  double peak_within(double seconds) const;

  /// The variance that each second adds to a sum of the rate, which is greater for bursty traffic.
  double variance() const { return variance_; }

private:
  std::vector<double> samples_;
  double level_ = 0;
  double trend_ = 0;  // For each second. Shrunk by as much as noise explains.
  double span_ = 0;   // The seconds that the line rests on.
  double variance_ = 0;
  std::optional<double> dispersion_;  // The variance over the mean, which is taken to outlast a jump.
};

}  // namespace dynamo
