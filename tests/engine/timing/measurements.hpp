/// The published GPU timings in `gpu-profiles`, and the fits to them. `timing_bench` shares this with the tests.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "engine/timing/profile.hpp"
#include "engine/timing/roofline.hpp"
#include "engine/timing/steady_state.hpp"

namespace dynamo::test {

/// One benchmark of a real deployment. Of a disaggregated one, it is the decode worker.
struct measured_run {
  std::string pair;  ///< Its model and GPU. Models of one shape count as one.
  deployment replica;
  steady_load load;
  bool is_aggregated = true;
  double token_seconds = 0;
};

/// Every row of AIConfigurator's table that has a batch size, as it is written. It does not give the format of the KV,
/// which is taken to be that of the weights.
absl::StatusOr<std::vector<measured_run>> read_runs(const std::filesystem::path& folder);

double predicted_token_seconds(const measured_run& run, const efficiencies& achieved);

/// Minimises a Cauchy loss on the logarithm of the time for a token, since some rows are far out. It starts from round
/// numbers, so that nothing leaks in from the shipped ones.
efficiencies fit_efficiencies(const std::vector<measured_run>& runs);

/// For each pair, the relative errors of its runs under efficiencies that were fitted without them.
std::map<std::string, std::vector<double>> held_out_errors(const std::vector<measured_run>& runs);

/// Llama 3.1 8B on one H200 behind Dynamo.
struct measured_worker {
  std::vector<timed_step> steps;
  std::vector<timed_prompt> prompts;
  double kv_tokens = 0;
};

absl::StatusOr<measured_worker> read_h200_worker(const std::filesystem::path& folder);

/// Relative errors, first of the steps and then of the prompts.
std::pair<std::vector<double>, std::vector<double>> errors_of(const worker_timing& timing,
                                                              const measured_worker& measured);

/// The absolute value that this share of some errors do not exceed.
double error_quantile(std::vector<double> errors, double share);

}  // namespace dynamo::test
