#include "graph/sim/capacity.hpp"

#include <cmath>
#include <utility>

#include "graph/sim/summary.hpp"

namespace dynamo::sim {
namespace {

/// A trace that is squeezed into this many seconds comes all at once.
constexpr double an_instant = 1e-3;

/// The search gives up where requests come this many seconds apart.
constexpr double sparsest_gap = 600;

/// To four digits, so that the figure which is shown repeats the run.
double rounded(double speedup) {
  return std::stod(fmt::format("{:.4g}", speedup));
}

}  // namespace

absl::StatusOr<capacity_result> find_capacity(const pb::GraphSpec& graph, const trace& load, run_options options,
                                              double precision, const std::function<void(double speedup)>& on_probe) {
  if (options.clients > 0)
    return invalid("capacity is a speed-up of the trace's times, which a fixed number of clients ignores");
  const double span = load.requests.empty() ? 0 : load.requests.back().arrival;
  const double requests = static_cast<double>(load.requests.size()) * options.copies;
  const double first = options.speedup;
  capacity_result found;
  double failed = 0;
  double stride = 2;
  options.stops_when_beyond_capacity = true;
  while (true) {
    if (on_probe)
      on_probe(options.speedup);
    DYNAMO_ASSIGN_OR_RETURN(auto run, simulate(graph, load, options));
    const bool passed = !run.was_stopped && summarize(run.requests).is_within_capacity();
    found.probes.push_back({options.speedup, passed});
    (passed ? found.speedup : failed) = options.speedup;
    if (passed)
      found.run = std::move(run);

    const double seconds = span / options.speedup;
    if (found.speedup > 0 && failed > 0) {
      options.speedup = rounded(std::sqrt(found.speedup * failed));
      if (failed <= found.speedup * (1 + precision) || options.speedup <= found.speedup || options.speedup >= failed)
        return found;
      continue;
    }
    found.is_unbounded = passed && seconds <= an_instant;
    if (found.is_unbounded)
      return found;
    if (!passed && (span == 0 || seconds / requests >= sparsest_gap))
      break;
    options.speedup = rounded(passed ? options.speedup * stride : options.speedup / stride);
    if (found.probes.size() >= 3)
      stride = 4;
  }
  if (on_probe)
    on_probe(first);
  options.speedup = first;
  options.stops_when_beyond_capacity = false;
  DYNAMO_ASSIGN_OR_RETURN(found.run, simulate(graph, load, options));
  return found;
}

}  // namespace dynamo::sim
