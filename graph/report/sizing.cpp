#include "graph/report/sizing.hpp"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/json.hpp"
#include "base/shell.hpp"
#include "engine/timing/slo.hpp"
#include "graph/file/wording.hpp"
#include "graph/report/simulation.hpp"
#include "graph/size/graph_text.hpp"

namespace dynamo::report {
namespace {

using graph_file::printable;
using sizing::trial;
using row = std::vector<std::string>;

constexpr int plot_columns = 64;
constexpr int plot_rows = 12;

bool is_disaggregated(const trial& one) {
  return one.part.prefill.has_value();
}

std::string_view mode_of(const sizing::plan& what) {
  return what.prefill ? "disaggregated" : "aggregated";
}

/// Null if none of that kind met the targets.
const trial* best_of(const sizing_answer& answer, bool disaggregated) {
  const auto found = std::ranges::find(answer.trials, disaggregated, is_disaggregated);
  return found == answer.trials.end() ? nullptr : &*found;
}

std::optional<double> disaggregation_gain(const sizing_answer& answer) {
  const auto* together = best_of(answer, false);
  const auto* apart = best_of(answer, true);
  if (together == nullptr || apart == nullptr)
    return std::nullopt;
  return apart->simulated.rate / together->simulated.rate;
}

/// The arguments that repeat the winner's trial.
row simulate_words(const sizing_answer& answer) {
  const auto& winner = answer.trials.front();
  row words{"simulate", answer.graph_file};
  const auto add = [&](const char* flag, const auto& value) {
    words.insert(words.end(), {flag, fmt::format("{}", value)});
  };
  if (answer.given.trace) {
    add("--trace", answer.trace_file);
    add("--speedup", winner.load.speedup);
    if (winner.load.copies > 1)
      add("--copies", winner.load.copies);
  } else {
    add("--isl", std::llround(answer.given.load.input));
    add("--osl", std::llround(answer.given.load.output));
    add("--clients", winner.load.clients);
    add("--ramp", fmt::format("{}s", winner.load.ramp));
    add("--requests", winner.requests);
  }
  if (!winner.is_whole() && winner.part.prefill)
    add("--set", fmt::format("prefill.replicas={}", winner.part.prefill->replicas));
  if (!winner.is_whole())
    add("--set", fmt::format("decode.replicas={}", winner.part.decode.replicas));
  return words;
}

std::string command_of(const row& words) {
  std::string text = "dynamo-run";
  for (const auto& word : words)
    text += " " + shell_word(word);
  return text;
}

std::string question_text(const sizing_answer& answer) {
  const auto& given = answer.given;
  return fmt::format("{} on {}, for {}prompts of {} tokens and outputs of {}", given.model_name,
                     given.devices_text(given.gpus), given.trace ? "a trace with mean " : "", figure(given.load.input),
                     figure(given.load.output));
}

/// What the whole graph serves.
std::string load_text(const sizing::problem& given, const trial& one) {
  if (given.trace)
    return figure(one.load.speedup * one.load.copies * one.scale) + "x trace";
  const double clients = std::floor(one.load.clients * one.scale);
  return figure(clients) + (clients == 1 ? " client" : " clients");
}

std::string winner_text(const sizing_answer& answer) {
  const auto& given = answer.given;
  const auto& winner = answer.trials.front();
  return fmt::format("{}, {}: {} output tokens/s ({} requests/s) at {}, simulated", mode_of(winner.part),
                     describe(winner.candidate.what), figure(winner.simulated.rate * given.load.output),
                     figure(winner.simulated.rate), load_text(given, winner));
}

std::string comparison_text(const sizing_answer& answer) {
  if (const auto gain = disaggregation_gain(answer))
    return fmt::format("The best disaggregated layout serves {:.2f}x what the best aggregated one does, simulated.",
                       *gain);
  return fmt::format("No {} layout fits and meets the targets.",
                     is_disaggregated(answer.trials.front()) ? "aggregated" : "disaggregated");
}

row notes_of(const sizing_answer& answer) {
  const auto& given = answer.given;
  const auto& winner = answer.trials.front();
  row notes{std::string{given.engine.caveat}};
  if (!winner.is_whole())
    notes.push_back(fmt::format("A part of the graph was simulated ({}), and its load is multiplied by {}.",
                                describe(winner.part), figure(winner.scale)));
  if (given.worker.profile().empty() && given.gpu.name == generic_cpu().name)
    notes.emplace_back(
        "The timing is a guess for a generic CPU. Measure yours with 'dynamo-run profile' for --profile.");
  else if (given.worker.profile().empty() && !given.gpu.is_measured)
    notes.push_back(fmt::format("The timing model has not been checked against a real {}.", given.gpu.name));
  if (given.load.too_long_share > 0)
    notes.push_back(fmt::format("{} of the prompts are too long for the model's context, and count as misses.",
                                percent_text(given.load.too_long_share)));
  return notes;
}

row table_header(const sizing::problem& given) {
  return {"Layout", fmt::format("{}s", given.unit()),      "Batch",      "Chunk",
          "Load",   fmt::format("Tok/s/{}", given.unit()), "Tok/s/user", "TTFT p50",
          "ITL p50"};
}

std::vector<row> table_rows(const sizing_answer& answer) {
  std::vector<row> rows;
  for (const auto& one : answer.trials) {
    const auto& what = one.candidate.what;
    const int chunk = what.prefill.value_or(what.decode).prefill_chunk;
    rows.push_back({describe(what), figure(what.gpus()), figure(what.decode.max_batch),
                    chunk > 0 ? figure(chunk) : "auto", load_text(answer.given, one),
                    figure(one.simulated.tokens_per_gpu(answer.given)), figure(one.simulated.tokens_per_user()),
                    time_text(one.simulated.ttft), time_text(one.simulated.itl)});
  }
  return rows;
}

std::string table_text(std::vector<row> rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& cells : rows)
    for (std::size_t column = 0; column < cells.size(); ++column)
      widths[column] = std::max(widths[column], cells[column].size());
  std::string text;
  for (const auto& cells : rows) {
    text += fmt::format("  {:<{}}", cells[0], widths[0]);
    for (std::size_t column = 1; column < cells.size(); ++column)
      text += fmt::format("  {:>{}}", cells[column], widths[column]);
    text += '\n';
  }
  return text;
}

/// The two frontiers, and then the trials of each kind.
plot frontier_plot(const sizing_answer& answer) {
  const auto& given = answer.given;
  const auto point_of = [&](const sizing::plan& what, const sizing::performance& how) {
    return point{.x = how.tokens_per_user(),
                 .y = how.tokens_per_gpu(given),
                 .tooltip = fmt::format("{}, max_batch {}", describe(what), what.decode.max_batch)};
  };
  plot result{.title = "Pareto frontier within the TTFT target (simulated)",
              .x = {.label = "tokens/s per user"},
              .y = {.label = fmt::format("tokens/s per {}", given.unit())},
              .data = {{.name = "aggregated, estimated", .style = mark::line_and_dots, .colour = 0},
                       {.name = "disaggregated, estimated", .style = mark::line_and_dots, .colour = 1},
                       {.name = "aggregated, in the simulator", .style = mark::dots, .colour = 2},
                       {.name = "disaggregated, in the simulator", .style = mark::dots, .colour = 3}},
              .rules = {{.is_vertical = true, .at = 1 / itl_limit(given.slo), .label = "ITL target"}},
              .is_wide = true};
  for (const auto* ranks : {&answer.found.aggregated, &answer.found.disaggregated})
    for (const auto& [what, expected] : ranks->frontier)
      result.data[what.prefill ? 1 : 0].points.push_back(point_of(what, expected));
  for (const auto& one : answer.trials) {
    auto& added =
        result.data[is_disaggregated(one) ? 3 : 2].points.emplace_back(point_of(one.candidate.what, one.simulated));
    added.label = &one == &answer.trials.front() ? "winner" : "";
  }
  return result;
}

std::string plot_text(const plot& what) {
  const double target = what.rules.front().at;
  point most;
  for (const auto& each : what.data)
    for (const auto& at : each.points)
      most = {std::max(most.x, at.x), std::max(most.y, at.y)};
  const auto column_of = [&](double x) { return std::lround(std::min(x / most.x, 1.0) * (plot_columns - 1)); };
  row lines(plot_rows, std::string(plot_columns, ' '));
  for (auto& line : lines)
    line[column_of(target)] = ':';
  for (std::size_t index = 0; index < what.data.size(); ++index) {
    for (const auto& at : what.data[index].points) {
      auto& cell = lines[std::lround((1 - at.y / most.y) * (plot_rows - 1))][column_of(at.x)];
      cell = index == 1 && (cell == 'a' || cell == '+') ? '+' : "adAD"[index];
    }
  }
  std::string text = fmt::format("{}: {} against {}\n", what.title, what.y.label, what.x.label);
  for (int index = 0; index < plot_rows; ++index) {
    const auto label = index == 0 ? figure(most.y) : std::string{index == plot_rows - 1 ? "0" : ""};
    text += fmt::format("{:>9} |{}\n", label, lines[index].substr(0, lines[index].find_last_not_of(' ') + 1));
  }
  return text +
         fmt::format("{:>11}{}\n{:>12}{:>{}}\n", '+', std::string(plot_columns, '-'), 0, figure(most.x),
                     plot_columns - 1) +
         "  Estimated: a aggregated, d disaggregated, + both. In the simulator: A, D. ITL target: the dotted line.\n";
}

/// Five digits are more than the model knows.
double rounded(double number) {
  return std::stod(fmt::format("{:.5g}", number));
}

json json_of(const sizing::pool& workers) {
  return {{"replicas", workers.replicas},
          {"tensor_parallel", workers.layout.tensor},
          {"pipeline_parallel", workers.layout.pipeline},
          {"expert_parallel", workers.layout.expert},
          {"data_parallel", workers.layout.data},
          {"max_batch", workers.max_batch},
          {"prefill_chunk", workers.prefill_chunk > 0 ? json(workers.prefill_chunk) : json("auto")}};
}

json json_of(const sizing::problem& given, const sizing::plan& what, const sizing::performance& how) {
  return {{"mode", mode_of(what)},
          {"gpus", what.gpus()},
          {"prefill", what.prefill ? json_of(*what.prefill) : json{}},
          {"decode", json_of(what.decode)},
          {"requests_per_second", rounded(how.rate)},
          {"tokens_per_second_per_gpu", rounded(how.tokens_per_gpu(given))},
          {"tokens_per_second_per_user", rounded(how.tokens_per_user())}};
}

json json_of(const sizing::problem& given, const trial* one) {
  if (one == nullptr)
    return {};
  auto out = json_of(given, one->candidate.what, one->simulated);
  if (given.trace)
    out["speedup"] = rounded(one->load.speedup * one->load.copies * one->scale);
  else
    out["clients"] = static_cast<std::uint64_t>(one->load.clients * one->scale);
  for (const auto& [name, ms] : {std::pair{"ttft_ms", one->summary.ttft_ms}, {"itl_ms", one->summary.itl_ms}})
    out[name] = {{"p50", rounded(ms.p50)}, {"p90", rounded(ms.p90)}, {"p99", rounded(ms.p99)}};
  out["attainment"] = rounded(one->summary.attainment);
  out["hit_rate"] = rounded(one->summary.hit_rate);
  out["simulated_gpus"] = one->part.gpus();
  out["estimated_tokens_per_second_per_gpu"] = rounded(one->candidate.expected.tokens_per_gpu(given));
  return out;
}

}  // namespace

std::string as_graph(const sizing_answer& answer) {
  row comments{fmt::format("Written by 'dynamo-run size': {}.", question_text(answer)),
               fmt::format("It is {}.", winner_text(answer))};
  std::ranges::copy(notes_of(answer), std::back_inserter(comments));
  comments.push_back("To check it: " + command_of(simulate_words(answer)));
  return sizing::graph_text(answer.given, answer.trials.front().candidate, comments);
}

std::string as_text(const sizing_answer& answer) {
  auto rows = table_rows(answer);
  rows.insert(rows.begin(), table_header(answer.given));
  auto text =
      fmt::format("{}\nTargets: {}\n\nThe best layouts, each at the most load that meets the targets (simulated):\n",
                  printable(question_text(answer)), slo_text(answer.given.slo));
  text += fmt::format("{}{}\n\n{}\n", table_text(std::move(rows)), comparison_text(answer),
                      plot_text(frontier_plot(answer)));
  text +=
      fmt::format("Wrote {}: {}\n  Start it: {}\n  Check it: {}\n", printable(answer.graph_file), winner_text(answer),
                  printable(command_of({answer.graph_file})), printable(command_of(simulate_words(answer))));
  return text + absl::StrJoin(notes_of(answer), "\n") + "\n";
}

std::string as_json(const sizing_answer& answer) {
  const auto& given = answer.given;
  const auto gain = disaggregation_gain(answer);
  json out{{"simulated", true},
           {"fits", true},
           {"model", given.model_name},
           {"gpu", given.gpu.name},
           {"gpus", given.gpus},
           {"engine", given.engine.name},
           {"isl", rounded(given.load.input)},
           {"osl", rounded(given.load.output)},
           {"slo",
            {{"ttft_ms", given.slo.ttft_ms()},
             {"ttft_slowdown", given.slo.ttft_slowdown() > 0 ? json(given.slo.ttft_slowdown()) : json{}},
             {"itl_ms", given.slo.itl_ms()}}},
           {"best", json_of(given, &answer.trials.front())},
           {"aggregated", json_of(given, best_of(answer, false))},
           {"disaggregated", json_of(given, best_of(answer, true))},
           {"disaggregation_gain", gain ? json(rounded(*gain)) : json{}},
           {"graph", answer.graph_file},
           {"check", simulate_words(answer)},
           {"notes", notes_of(answer)},
           {"candidates", json::array()},
           {"frontier", {{"aggregated", json::array()}, {"disaggregated", json::array()}}}};
  for (const auto& one : answer.trials)
    out["candidates"].push_back(json_of(given, &one));
  for (const auto* ranks : {&answer.found.aggregated, &answer.found.disaggregated})
    for (const auto& [what, expected] : ranks->frontier)
      out["frontier"][std::string{mode_of(what)}].push_back(json_of(given, what, expected));
  return dump_json(out) + "\n";
}

std::string as_html(const sizing_answer& answer) {
  const auto& given = answer.given;
  const auto& winner = answer.trials.front();
  page out{"Simulated sizing of " + given.model_name};
  out.paragraph(fmt::format("{}. Targets: {}. Every figure is simulated.", question_text(answer), slo_text(given.slo)));
  out.tiles({{"Best layout", std::string{mode_of(winner.part)}, describe(winner.candidate.what)},
             {fmt::format("Tokens/s per {}", given.unit()), figure(winner.simulated.tokens_per_gpu(given)),
              "at " + load_text(given, winner)},
             {"Tokens/s per user", figure(winner.simulated.tokens_per_user()), "median"},
             {"TTFT", time_text(winner.simulated.ttft), "p99 " + time_text(winner.summary.ttft_ms.p99 / 1000)}});
  for (const auto& note : notes_of(answer))
    out.warning(note);
  out.plots({frontier_plot(answer)});
  out.heading("The best layouts");
  out.table(table_header(given), table_rows(answer));
  out.paragraph(comparison_text(answer));
  out.heading(answer.graph_file);
  out.code(as_graph(answer));
  return out.html();
}

}  // namespace dynamo::report
