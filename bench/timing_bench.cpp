// Fits the roofline to published GPU timings, and says how far it is off on runs that a fit has not seen.
#include <fmt/core.h>

#include <algorithm>
#include <cstdio>

#include "engine/timing/measurements.hpp"
#include "measure.hpp"

namespace dynamo::bench {
namespace {

void print_errors(std::string_view name, const std::vector<double>& errors) {
  const auto too_slow = std::ranges::count_if(errors, [](double error) { return error > 0; });
  fmt::print("  {:<26}{:>5}{:>9.1f}%{:>9.1f}%{:>9.0f}%\n", name, errors.size(), 100 * test::error_quantile(errors, 0.5),
             100 * test::error_quantile(errors, 0.9),
             100.0 * static_cast<double>(too_slow) / static_cast<double>(errors.size()));
}

void print_heading(std::string_view title) {
  fmt::print("{}\n  {:<26}{:>5}{:>10}{:>10}{:>10}\n", title, "", "rows", "median", "p90", "too slow");
}

absl::Status fit_roofline(const std::filesystem::path& folder) {
  DYNAMO_ASSIGN_OR_RETURN(const auto runs, test::read_runs(folder));
  if (runs.empty())
    return invalid("no run in {} has a batch size", folder.string());
  print_heading("Error of the modelled time for an output token, each pair held out of its own fit");
  std::vector<double> all;
  for (const auto& [pair, errors] : test::held_out_errors(runs)) {
    print_errors(pair, errors);
    all.insert(all.end(), errors.begin(), errors.end());
  }
  print_errors("all", all);

  fmt::print("\n{:<10}{:>10}{:>20}{:>10}{:>16}{:>14}{:>16}\n", "", "memory", "quantized_compute", "link",
             "kernel_seconds", "hop_seconds", "stream_seconds");
  for (const auto& [name, fitted] : {std::pair{"all rows", test::fit_efficiencies(runs)}, {"shipped", {}}})
    fmt::print("{:<10}{:>10.3f}{:>20.3f}{:>10.3f}{:>16.2e}{:>14.2e}{:>16.2e}\n", name, fitted.memory,
               fitted.quantized_compute, fitted.link, fitted.kernel_seconds, fitted.hop_seconds, fitted.stream_seconds);
  return absl::OkStatus();
}

absl::Status fit_h200(const std::filesystem::path& folder) {
  DYNAMO_ASSIGN_OR_RETURN(const auto measured, test::read_h200_worker(folder));
  DYNAMO_ASSIGN_OR_RETURN(auto profile, fit_profile(measured.steps, measured.prompts));
  profile.description = "Llama 3.1 8B in fp8 on an H200";
  fmt::print("\n{}\n", format_profile(profile));

  DYNAMO_ASSIGN_OR_RETURN(const auto model, find_model_shape("Llama-3.1-8B-FP8"));
  DYNAMO_ASSIGN_OR_RETURN(const auto gpu, find_hardware("h200"));
  DYNAMO_ASSIGN_OR_RETURN(const auto estimate, roofline::make({model, gpu}));
  const worker_timing profiled{.step_seconds = [&](const step_work& work) { return profile.costs.of(work); },
                               .request_seconds = profile.request_seconds};
  print_heading("Error on the rows that this profile was fitted to");
  for (const auto& [name, timing] : {std::pair{"profile", profiled}, {"roofline", timing_of(estimate)}}) {
    const auto [steps, prompts] = test::errors_of(timing, measured);
    print_errors(fmt::format("{}, ITL", name), steps);
    print_errors(fmt::format("{}, TTFT", name), prompts);
  }
  fmt::print("KV tokens: {} measured, {} by the roofline\n", measured.kv_tokens, estimate.kv_tokens());
  return absl::OkStatus();
}

absl::Status time_steps() {
  constexpr int steps = 2'000'000;
  DYNAMO_ASSIGN_OR_RETURN(const auto model, find_model_shape("DeepSeek-R1"));
  DYNAMO_ASSIGN_OR_RETURN(const auto gpu, find_hardware("gb200"));
  DYNAMO_ASSIGN_OR_RETURN(const auto estimate, roofline::make({model, gpu, {.expert = 32, .data = 32}}));
  const auto timing = timing_of(estimate);
  const double start = thread_seconds();
  for (int step = 0; step < steps; ++step)
    timing.step_seconds({1.0 * (step % 1024), 4096.0 * (step % 1024), 512, 1e6});
  fmt::print("\nThe roofline of DeepSeek-R1 prices a step in {:.0f} ns\n", (thread_seconds() - start) * 1e9 / steps);
  return absl::OkStatus();
}

absl::Status run(const std::filesystem::path& folder) {
  DYNAMO_RETURN_IF_ERROR(fit_roofline(folder));
  DYNAMO_RETURN_IF_ERROR(fit_h200(folder));
  return time_steps();
}

}  // namespace
}  // namespace dynamo::bench

int main(int argc, char** argv) {
  if (argc != 2) {
    fmt::print(stderr, "Usage: timing_bench FOLDER, such as ../shared/data/gpu-profiles\n");
    return 2;
  }
  const auto status = dynamo::bench::run(argv[1]);
  if (!status.ok())
    fmt::print(stderr, "timing_bench: {}\n", dynamo::message_of(status));
  return status.ok() ? 0 : 1;
}
