#include "graph/cli/simulate.hpp"

#include <utility>

#include "base/shell.hpp"
#include "graph/cli/console.hpp"
#include "graph/cli/tool_support.hpp"
#include "graph/report/simulation.hpp"

namespace dynamo::cli {
namespace {

constexpr auto simulate_usage = R"(
Usage: dynamo-run simulate GRAPH --trace FILE [--speedup X | --find-capacity] [OPTIONS]
       dynamo-run simulate GRAPH --rate R --isl N --osl N [OPTIONS]
)";

constexpr auto simulate_examples = R"(Examples:
  dynamo-run simulate configs/sim-h200-llama8b.yaml --rate 40 --isl 4000 --osl 300 --spread 0.5
  dynamo-run simulate configs/sim-h200-llama8b.yaml --trace trace.jsonl --find-capacity --report report.html
  dynamo-run simulate configs/sim-h200-llama8b.yaml --trace trace.csv --kill-every 5m --set decode.replicas=4 --json)";

constexpr double min_speedup = 1e-4;
constexpr double max_speedup = 1e12;
constexpr double capacity_precision = 0.01;

absl::StatusOr<sim::run_options> read_run_options(const arguments& given) {
  sim::run_options options;
  flag_reader flags{given};
  if (flags.has("--search-from") && !flags.has("--find-capacity"))
    return invalid("--search-from needs --find-capacity");
  if (flags.has("--ramp") && !flags.has("--clients"))
    return invalid("--ramp needs --clients");
  flags.exclude("--speedup", "--find-capacity", "the search chooses it, starting at --search-from");
  for (const auto* flag : {"--speedup", "--find-capacity", "--rate", "--day"})
    flags.exclude(flag, "--clients", "clients ignore the times of arrival");
  flags.exclude("--copies", "--day", "copies start at different points, which would flatten the day; raise --rate");
  flags.number("--speedup", min_speedup, max_speedup, options.speedup);
  flags.number("--search-from", min_speedup, max_speedup, options.speedup);
  flags.count("--copies", 1, 100'000, options.copies);
  flags.count("--clients", 1, 1'000'000, options.clients);
  flags.seconds("--ramp", "0s", "24h", options.ramp);
  flags.seconds("--kill-every", "100ms", "8760h", options.kill_every);
  flags.seconds("--hang-every", "100ms", "8760h", options.hang_every);
  flags.seed(options.seed);
  DYNAMO_RETURN_IF_ERROR(flags.status());
  return options;
}

absl::Status play(const pb::GraphSpec& graph, const sim::trace& load, bool finds_capacity, report::simulation& into) {
  progress_line progress;
  std::string activity = "simulating";
  auto options = into.options;
  options.progress = [&](double share) { progress.show(activity, share); };
  if (!finds_capacity) {
    DYNAMO_ASSIGN_OR_RETURN(into.run, sim::simulate(graph, load, options));
    return absl::OkStatus();
  }
  int runs = 0;
  const auto announce = [&](double speedup) { activity = fmt::format("run {}, at {}x", ++runs, speedup); };
  DYNAMO_ASSIGN_OR_RETURN(auto found, sim::find_capacity(graph, load, options, capacity_precision, announce));
  into.run = std::move(found.run);
  into.capacity = {found.speedup, found.is_unbounded, std::move(found.probes)};
  if (found.speedup > 0)
    into.options.speedup = found.speedup;
  return absl::OkStatus();
}

/// Without the flags that only choose the output.
std::string command_of(const arguments& given) {
  std::string command = "dynamo-run simulate";
  for (const auto& operand : given.operands)
    command += " " + shell_word(operand);
  const auto add = [&](const std::string& words) { command += " \\\n  " + words; };
  for (const auto& [flag, value] : given.values) {
    if (flag == "--find-capacity")
      add(flag);
    else if (flag != "--json" && flag != "--report")
      add(flag + (flag.starts_with("--") ? " " : "=") + shell_word(value));
  }
  for (const auto& text : given.sets)
    add("--set " + shell_word(text));
  return command;
}

absl::Status run_simulate(const arguments& given) {
  report::simulation result;
  DYNAMO_ASSIGN_OR_RETURN(result.options, read_run_options(given));
  DYNAMO_ASSIGN_OR_RETURN(const auto page, choose_output_file(given, "--report"));
  DYNAMO_ASSIGN_OR_RETURN(const auto graph, read_graph_for_simulation(given));
  DYNAMO_ASSIGN_OR_RETURN(const auto load, read_load(given));
  silence_log();
  DYNAMO_RETURN_IF_ERROR(play(graph, load, given.find("--find-capacity") != nullptr, result));
  result.summary = sim::summarize(result.run.requests);
  result.graph = given.operands.empty() ? "a generated graph" : given.operands.front();
  result.command = command_of(given);
  // Neither output is lost because the other cannot be written.
  auto status = page ? write_output_file(*page, report::as_html(result)) : absl::OkStatus();
  status.Update(print(given.find("--json") != nullptr ? report::as_json(result) : report::as_text(result)));
  return status;
}

}  // namespace

tool simulate_tool() {
  auto flags = load_flags();
  flags.insert(flags.end(),
               {{"--speedup", "X", "Divide the times of arrival by X"},
                {"--find-capacity", "", "Find the highest speed-up at which 90% meet the SLO and none starves"},
                {"--search-from", "X", "The speed-up that this search tries first (default 1)"},
                {"--copies", "N", "Play N copies of the load at once, each with prefixes of its own"},
                {"--clients", "N", "Ignore the times: each client sends a request when its last has ended"},
                {"--ramp", "TIME", "Let the clients join one by one over this time (default 0s)"},
                {"--kill-every", "TIME", "Kill a random worker this often, on average"},
                {"--hang-every", "TIME", "Make a random worker hang this often, on average"},
                {"--json", "", "Print the result as JSON"},
                {"--report", "FILE", "Write a page with plots, as HTML"}});
  return {.name = "simulate",
          .summary = "Play a trace or a synthetic load on a graph, on a virtual clock",
          .usage = simulate_usage,
          .examples = simulate_examples,
          .takes_graph = true,
          .flags = std::move(flags),
          .run = run_simulate};
}

}  // namespace dynamo::cli
