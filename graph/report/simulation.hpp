/// A simulator's result for people and for programs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/report/page.hpp"
#include "graph/sim/capacity.hpp"
#include "graph/sim/summary.hpp"

namespace dynamo::report {

struct capacity_search {
  double speedup = 0;
  bool is_unbounded = false;
  std::vector<sim::capacity_probe> probes;
};

struct simulation {
  std::string graph;         ///< As the user named it.
  std::string command;       ///< That repeats the run.
  sim::run_options options;  ///< Of `run`.
  sim::run_result run;
  sim::summary summary;
  std::optional<capacity_search> capacity;
};

std::string as_text(const simulation& result);

/// One line, which holds nothing that differs between two runs with the same seed.
std::string as_json(const simulation& result);

/// Its size does not grow with the number of requests.
std::string as_html(const simulation& result);

// The wording that the text and the page share.

/// "850 ms", "12.3 s", "59.1 min" or "24 h".
std::string time_text(double seconds);
/// Only all is 100%, and only none is 0%.
std::string percent_text(double share);
std::string slo_text(const pb::Slo& slo);
std::string capacity_text(const simulation& result);
std::vector<std::string> warnings(const simulation& result);

/// From the first arrival to the last, or 0 if they came at once.
double requests_a_second(const sim::run_result& run);

}  // namespace dynamo::report
