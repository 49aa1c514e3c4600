#include "engine/timing/measurements.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>

#include "base/files.hpp"
#include "engine/timing/least_squares.hpp"

namespace dynamo::test {
namespace {

using csv_row = std::map<std::string, std::string>;

/// No cell of these files is quoted.
absl::StatusOr<std::vector<csv_row>> read_csv(const std::filesystem::path& file) {
  DYNAMO_ASSIGN_OR_RETURN(const auto text, read_text_file(file, std::size_t{1} << 24));
  std::vector<std::string> header;
  std::vector<csv_row> rows;
  for (const auto line : absl::StrSplit(text, '\n', absl::SkipWhitespace{})) {
    const std::vector<std::string> cells = absl::StrSplit(absl::StripAsciiWhitespace(line), ',');
    if (header.empty()) {
      header = cells;
      continue;
    }
    if (cells.size() != header.size())
      return invalid("{}: row {} has {} cells, not {}", file.string(), rows.size() + 1, cells.size(), header.size());
    auto& row = rows.emplace_back();
    for (std::size_t column = 0; column < cells.size(); ++column)
      row[header[column]] = cells[column];
  }
  if (rows.empty())
    return invalid("{} has no rows", file.string());
  return rows;
}

/// 0 for an empty cell.
double number_in(csv_row& row, const std::string& column) {
  double number = 0;
  return absl::SimpleAtod(row[column], &number) ? number : 0;
}

absl::StatusOr<measured_run> run_in(csv_row& row, const std::string& prefix) {
  const auto degree = [&](const char* column) {
    return std::max(static_cast<int>(number_in(row, prefix + column)), 1);
  };
  DYNAMO_ASSIGN_OR_RETURN(auto model, find_model_shape(row["model_path"]));
  DYNAMO_ASSIGN_OR_RETURN(const auto gpu, find_hardware(row["system"]));
  DYNAMO_ASSIGN_OR_RETURN(const auto format, parse_number_format(row["precision"].empty() ? "bf16" : row["precision"]));
  model.quantize(format);
  const parallel_layout layout{degree("tp_size"), degree("pp_size"), degree("moe_ep_size"),
                               degree("attention_dp_size")};
  measured_run run{
      .pair = fmt::format("{} on {}", model.has_latent_attention() ? "DeepSeek-V3/R1" : model.name, gpu.name),
      .replica = {model, gpu, layout, format},
      .load = {.concurrency = 1.0 * degree("batch_size") * layout.data,
               .prompt_tokens = number_in(row, "isl"),
               .output_tokens = number_in(row, "osl")},
      .is_aggregated = prefix.empty(),
      .token_seconds = number_in(row, "silicon_tpot_ms") / 1000};
  DYNAMO_RETURN_IF_ERROR(roofline::make(run.replica).status());
  const bool is_whole = run.token_seconds > 0 && run.load.prompt_tokens > 0 && run.load.output_tokens > 0;
  if (!is_whole)
    return invalid("a run of {} lacks its lengths or its time", run.pair);
  return run;
}

}  // namespace

absl::StatusOr<std::vector<measured_run>> read_runs(const std::filesystem::path& folder) {
  DYNAMO_ASSIGN_OR_RETURN(auto rows, read_csv(folder / "aiconfigurator_silicon_h100_h200.csv"));
  std::vector<measured_run> runs;
  for (auto& row : rows) {
    const std::string prefix = row["mode"] == "agg" ? "" : "decode_";
    if (number_in(row, prefix + "batch_size") > 0) {
      DYNAMO_ASSIGN_OR_RETURN(runs.emplace_back(), run_in(row, prefix));
    }
  }
  return runs;
}

double predicted_token_seconds(const measured_run& run, const efficiencies& achieved) {
  const auto timing = timing_of(roofline::make(run.replica, achieved).value());
  return (run.is_aggregated ? aggregated_state(timing, run.load) : decode_state(timing, run.load)).token_seconds;
}

efficiencies fit_efficiencies(const std::vector<measured_run>& runs) {
  constexpr std::array terms{&efficiencies::memory,      &efficiencies::quantized_compute,
                             &efficiencies::link,        &efficiencies::kernel_seconds,
                             &efficiencies::hop_seconds, &efficiencies::stream_seconds};
  constexpr int rounds = 20;
  constexpr double ordinary_error = 0.15;
  constexpr double nudge = 1e-4;
  constexpr double damping = 0.01;
  efficiencies fitted{0.5, 0.5, 0.5, 1e-5, 1e-5, 1e-5};
  // Gauss-Newton in the logarithms of the terms, with the runs weighed anew in each round.
  for (int round = 0; round < rounds; ++round) {
    normal_equations<terms.size()> equations;
    for (const auto& run : runs) {
      const double predicted = predicted_token_seconds(run, fitted);
      std::array<double, terms.size()> slopes{};
      for (std::size_t term = 0; term < terms.size(); ++term) {
        auto nudged = fitted;
        nudged.*terms[term] *= 1 + nudge;
        slopes[term] = (predicted_token_seconds(run, nudged) / predicted - 1) / nudge;
      }
      const double error = std::log(run.token_seconds / predicted);
      equations.add(slopes, error, 1 / (1 + std::pow(error / ordinary_error, 2)));
    }
    for (std::size_t term = 0; term < terms.size(); ++term)
      equations.products[term][term] += damping;
    const auto change = equations.solve();
    for (std::size_t term = 0; term < terms.size(); ++term)
      fitted.*terms[term] *= std::exp(std::clamp(change[term], -0.5, 0.5));
  }
  return fitted;
}

std::map<std::string, std::vector<double>> held_out_errors(const std::vector<measured_run>& runs) {
  std::map<std::string, std::vector<double>> errors;
  for (const auto& run : runs)
    errors.try_emplace(run.pair);
  for (auto& [pair, list] : errors) {
    std::vector<measured_run> held;
    std::vector<measured_run> rest;
    for (const auto& run : runs)
      (run.pair == pair ? held : rest).push_back(run);
    const auto fitted = fit_efficiencies(rest);
    for (const auto& run : held)
      list.push_back(predicted_token_seconds(run, fitted) / run.token_seconds - 1);
  }
  return errors;
}

absl::StatusOr<measured_worker> read_h200_worker(const std::filesystem::path& folder) {
  // Beyond this the latency stops rising, so probably not all of the requests ran at once.
  constexpr double most_streams = 1000;
  DYNAMO_ASSIGN_OR_RETURN(auto decodes, read_csv(folder / "dynamo_h200_llama3.1-8b_decode.csv"));
  DYNAMO_ASSIGN_OR_RETURN(auto prefills, read_csv(folder / "dynamo_h200_llama3.1-8b_prefill.csv"));
  measured_worker worker{.kv_tokens = number_in(decodes.front(), "max_kv_tokens")};
  for (auto& row : decodes) {
    const double context = number_in(row, "x_kv_usage") * worker.kv_tokens;
    if (const double streams = context / number_in(row, "y_context_length"); streams <= most_streams)
      worker.steps.push_back({{streams, context}, number_in(row, "z_itl") / 1000});
  }
  for (auto& row : prefills)
    worker.prompts.push_back({number_in(row, "prefill_isl"), number_in(row, "prefill_ttft") / 1000});
  return worker;
}

std::pair<std::vector<double>, std::vector<double>> errors_of(const worker_timing& timing,
                                                              const measured_worker& measured) {
  std::pair<std::vector<double>, std::vector<double>> errors;
  for (const auto& step : measured.steps)
    errors.first.push_back(timing.step_seconds(step.work) / step.seconds - 1);
  for (const auto& prompt : measured.prompts)
    errors.second.push_back(timing.unloaded_prefill_seconds(prompt.tokens) / prompt.seconds - 1);
  return errors;
}

double error_quantile(std::vector<double> errors, double share) {
  for (auto& error : errors)
    error = std::abs(error);
  std::ranges::sort(errors);
  const double place = share * static_cast<double>(errors.size() - 1);
  const auto below = static_cast<std::size_t>(place);
  return std::lerp(errors[below], errors[std::min(below + 1, errors.size() - 1)], place - std::floor(place));
}

}  // namespace dynamo::test
