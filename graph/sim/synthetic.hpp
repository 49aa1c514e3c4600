/// Made-up loads, and a day's load from a shorter one.
#pragma once

#include <cstdint>

#include "base/status.hpp"
#include "graph/sim/trace.hpp"

namespace dynamo::sim {

struct synthetic_load {
  std::uint32_t requests = 1000;
  double rate = 10;                   ///< Requests a second.
  double burstiness = 1;              ///< The gaps' standard deviation over their mean: 0 is even, and 1 is Poisson.
  std::uint32_t input_tokens = 1000;  ///< The mean of a first turn, with its prefix.
  std::uint32_t output_tokens = 200;
  double spread = 0;                ///< The lengths' standard deviation over their mean. They are log-normal.
  std::uint32_t prefix_tokens = 0;  ///< Each conversation starts with one of `prefixes`.
  std::uint32_t prefixes = 1;
  std::uint32_t turns = 1;  ///< A later turn repeats the last prompt and its output, and adds as much as the first did.
  double turn_seconds = 30;  ///< The mean time from one turn to the next.
  std::uint32_t images = 0;  ///< That each turn adds, beyond `input_tokens`.
  std::uint32_t image_tokens = 1024;
  std::uint32_t image_pool = 0;  ///< They are drawn from so many. With 0, each is new.
  std::uint64_t seed = 1;
};

absl::StatusOr<trace> synthesize(const synthetic_load& load);

/// Requests a second, or 0 if they all come at once.
double mean_rate(const trace& load);

/// Stretches or shrinks the time so that `mean_rate` is `rate`.
absl::Status set_rate(trace& load, double rate);

/// Repeats a trace, with new prefixes each time, for `hours`. Its mean rate stays, and follows a cosine from a trough
/// at both ends to a peak of `swing` times the trough in the middle. For a busier day, call `set_rate` first.
absl::StatusOr<trace> shape_into_day(const trace& load, double swing, double hours = 24);

}  // namespace dynamo::sim
