#include "graph/cli/profile.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "graph/cli/console.hpp"
#include "graph/cli/tool_support.hpp"
#include "graph/file/wording.hpp"
#include "graph/profile/lone_worker.hpp"

namespace dynamo::cli {
namespace {

using graph_file::printable;
using profiling::profiled_worker;

constexpr auto profile_usage = R"(
Usage: dynamo-run profile GRAPH [--node NAME] [--output FILE] [OPTIONS]
       dynamo-run profile MODEL [--output FILE] [OPTIONS]
)";

constexpr auto profile_examples = R"(Examples:
  dynamo-run profile configs/aggregated.yaml --output cpu.json
  dynamo-run profile HuggingFaceTB/SmolLM2-135M-Instruct --set decode.threads=4 --json)";

constexpr auto default_output = "profile.json";
constexpr double default_seconds = 45;

/// A prompt's time to its first token if it has no streams, and else a step's.
struct fitted_point {
  step_work work;
  double measured = 0;
  double fitted = 0;

  double error() const { return fitted / measured - 1; }
};

struct fit_review {
  std::vector<fitted_point> points;
  double median_error = 0;
  double worst_error = 0;
};

fit_review review(const profiled_worker& worker) {
  const auto& costs = worker.profile.costs;
  fit_review result;
  for (const auto& prompt : worker.measured.prompts) {
    step_work work;
    work.add_prompt(0, prompt.tokens);
    result.points.push_back(
        {work, prompt.seconds, worker.profile.request_seconds + prompt.steps * costs.step + costs.of_prompts(work)});
  }
  for (const auto& step : worker.measured.steps)
    result.points.push_back({step.work, step.seconds, costs.of(step.work)});
  std::vector<double> errors;
  errors.reserve(result.points.size());
  for (const auto& point : result.points)
    errors.push_back(std::abs(point.error()));
  std::ranges::sort(errors);
  result.median_error = errors[errors.size() / 2];
  result.worst_error = errors.back();
  return result;
}

std::string profile_as_text(const profiled_worker& worker, const fit_review& fit, const std::string& file) {
  auto text =
      fmt::format("Timed {}, in {} round{}.\n\n{:<44}{:>12}{:>12}{:>8}\n", printable(worker.profile.description),
                  worker.measured.rounds, worker.measured.rounds == 1 ? "" : "s", "", "Measured", "Fitted", "Error");
  for (const auto& point : fit.points) {
    const auto& work = point.work;
    const auto what = work.streams == 0 ? fmt::format("First token, prompt of {:.0f}", work.prompt_tokens)
                                        : fmt::format("Step, batch of {:.0f}, mean context of {:.0f}", work.streams,
                                                      work.stream_context / work.streams);
    text += fmt::format("{:<44}{:>9.2f} ms{:>9.2f} ms{:>+7.0f}%\n", what, point.measured * 1000, point.fitted * 1000,
                        point.error() * 100);
  }
  if (const double seconds = worker.profile.image_token_seconds; seconds > 0)
    text += fmt::format("{:<44}{:>9.2f} ms\n", "Vision tower, for each token", seconds * 1000);
  return text + fmt::format(
                    "\nThe fit's error on these points is {0:.1f}% at the median and {1:.1f}% at worst. A replica "
                    "starts in {2:.2f} s.\nWrote {3}. To simulate with it, give the node 'profile: {3}', or add --set "
                    "{4}.profile={3}\n",
                    fit.median_error * 100, fit.worst_error * 100, worker.profile.start_seconds, file, worker.node);
}

std::string profile_as_json(const profiled_worker& worker, const fit_review& fit, const std::string& file) {
  auto points = json::array();
  for (const auto& point : fit.points)
    points.push_back({{"prompt_tokens", point.work.prompt_tokens},
                      {"streams", point.work.streams},
                      {"stream_context", point.work.stream_context},
                      {"measured_ms", point.measured * 1000},
                      {"fitted_ms", point.fitted * 1000}});
  return dump_json({{"node", worker.node},
                    {"file", file},
                    {"profile", json::parse(format_profile(worker.profile))},
                    {"rounds", worker.measured.rounds},
                    {"median_error", fit.median_error},
                    {"worst_error", fit.worst_error},
                    {"points", std::move(points)}}) +
         "\n";
}

absl::Status run_profile(const arguments& as_typed) {
  auto given = as_typed;
  if (given.operands.empty() && given.find("--model") == nullptr && given.find("out") == nullptr)
    return invalid("expected a graph file or a model; see --help");
  if (given.operands.empty() || !names_graph_file(given.operands.front()))
    given.values.emplace("out", "native");
  std::error_code ignored;
  if (given.values.emplace("--output", default_output).second && std::filesystem::exists(default_output, ignored))
    return invalid("{} exists already; name it with --output to replace it, or name another file", default_output);
  flag_reader flags{given};
  double seconds = default_seconds;
  flags.seconds("--duration", "1s", "1h", seconds);
  DYNAMO_RETURN_IF_ERROR(flags.status());
  DYNAMO_ASSIGN_OR_RETURN(const auto file, choose_output_file(given, "--output"));
  DYNAMO_ASSIGN_OR_RETURN(auto written, read_graph(given));

  const auto measure = [&] {
    progress_line progress;
    const auto* node = given.find("--node");
    return profiling::profile_worker(std::move(written), node != nullptr ? *node : "", seconds,
                                     [&](double share) { progress.show("timing the worker", std::min(share, 1.0)); });
  };
  DYNAMO_ASSIGN_OR_RETURN(const auto worker, measure());
  DYNAMO_RETURN_IF_ERROR(write_output_file(file.value_or(default_output), format_profile(worker.profile)));
  const auto fit = review(worker);
  const auto& name = *given.find("--output");
  return print(flags.has("--json") ? profile_as_json(worker, fit, name)
                                   : profile_as_text(worker, fit, printable(name)));
}

}  // namespace

tool profile_tool() {
  return {.name = "profile",
          .summary = "Time a real worker, and write the profile that simulations of it need",
          .usage = profile_usage,
          .examples = profile_examples,
          .takes_graph = true,
          .flags = {{"--node", "NAME", "The worker node to time (default: the first decode node)"},
                    {"--output", "FILE", "Where to write the profile (default profile.json)"},
                    {"--duration", "TIME", "About how long to measure; longer reaches longer prompts (default 45s)"},
                    {"--json", "", "Print the result as JSON"}},
          .run = run_profile};
}

}  // namespace dynamo::cli
