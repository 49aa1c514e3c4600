#include "graph/report/simulation.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::report {
namespace {

constexpr std::size_t most_error_lines = 5;

double thousandths(double number) {
  return std::round(number * 1000) / 1000;
}

json percentiles_json(const sim::percentiles& ms) {
  return {{"mean", thousandths(ms.mean)},
          {"p50", thousandths(ms.p50)},
          {"p90", thousandths(ms.p90)},
          {"p99", thousandths(ms.p99)},
          {"max", thousandths(ms.max)}};
}

std::string percentiles_text(const sim::percentiles& ms) {
  if (ms.max == 0)
    return "none";
  return fmt::format("p50 {}, p90 {}, p99 {}, max {}", time_text(ms.p50 / 1000), time_text(ms.p90 / 1000),
                     time_text(ms.p99 / 1000), time_text(ms.max / 1000));
}

/// The least and the most that were ready at one time.
std::pair<std::uint32_t, std::uint32_t> replica_range(const sim::run_result& run, std::size_t pool) {
  if (run.timeline.empty())
    return {};
  const auto ready = [&](const sim::timeline_point& at) { return at.pools[pool].ready; };
  const auto [least, most] = std::ranges::minmax_element(run.timeline, {}, ready);
  return {ready(*least), ready(*most)};
}

void add_lists(const sim::run_result& run, json& out) {
  for (const auto* name : {"pools", "errors", "decisions", "faults"})
    out[name] = json::array();
  for (std::size_t index = 0; index < run.pools.size(); ++index) {
    const auto& pool = run.pools[index];
    const auto [least, most] = replica_range(run, index);
    out["pools"].push_back({{"node", pool.node},
                            {"gpus_each", pool.gpus_each},
                            {"least_ready", least},
                            {"most_ready", most},
                            {"timing", pool.timing},
                            {"is_a_guess", pool.is_a_guess}});
  }
  for (const auto& [cause, requests] : run.errors)
    out["errors"].push_back({{"cause", cause}, {"requests", requests}});
  for (const auto& [seconds, what] : run.decisions)
    out["decisions"].push_back({{"seconds", thousandths(seconds)},
                                {"node", what.node},
                                {"before", what.before},
                                {"after", what.after},
                                {"switched_from", what.switched_from.empty() ? json{} : json(what.switched_from)},
                                {"is_advice", what.is_advice},
                                {"reason", what.reason}});
  for (const auto& fault : run.faults)
    out["faults"].push_back(
        {{"seconds", thousandths(fault.seconds)}, {"node", fault.node}, {"kind", fault.hangs ? "hang" : "kill"}});
}

}  // namespace

std::string time_text(double seconds) {
  if (seconds < 0.9995)
    return figure(seconds * 1000) + " ms";
  if (seconds < 120)
    return figure(seconds) + " s";
  return seconds < 7200 ? figure(seconds / 60) + " min" : figure(seconds / 3600) + " h";
}

std::string percent_text(double share) {
  return share <= 0 || share >= 1 ? fmt::format("{:.0f}%", 100 * share)
                                  : fmt::format("{:.1f}%", std::clamp(100 * share, 0.1, 99.9));
}

std::string slo_text(const pb::Slo& slo) {
  const auto fixed = time_text(static_cast<double>(slo.ttft_ms()) / 1000);
  const auto relative = figure(slo.ttft_slowdown()) + "x unloaded";
  std::string text = "any TTFT";
  if (slo.ttft_ms() > 0 && slo.ttft_slowdown() > 0)
    text = fmt::format("TTFT within {} or {}", fixed, relative);
  else if (slo.ttft_ms() > 0 || slo.ttft_slowdown() > 0)
    text = "TTFT within " + (slo.ttft_ms() > 0 ? fixed : relative);
  return text +
         (slo.itl_ms() > 0 ? ", mean ITL within " + time_text(static_cast<double>(slo.itl_ms()) / 1000) : ", any ITL");
}

double requests_a_second(const sim::run_result& run) {
  const double seconds = run.requests.empty() ? 0 : run.requests.back().arrival;
  return seconds > 0 ? static_cast<double>(run.requests.size() - 1) / seconds : 0;
}

std::string capacity_text(const simulation& result) {
  const auto& found = *result.capacity;
  if (found.is_unbounded)
    return "not reached: the load meets the SLO even when all of it comes at once; add to it with --copies";
  if (found.speedup == 0)
    return fmt::format("none: the load misses the SLO at every speed-up down to {}x", found.probes.back().speedup);
  return fmt::format("a speed-up of {}x, which is {} requests/s", found.speedup, figure(requests_a_second(result.run)));
}

std::vector<std::string> warnings(const simulation& result) {
  std::vector<std::string> found;
  for (const auto& pool : result.run.pools) {
    if (pool.is_a_guess)
      found.push_back(fmt::format(
          "the timing of '{}' is a guess; measure it with 'dynamo-run profile' and set the node's profile", pool.node));
  }
  return found;
}

std::string as_text(const simulation& result) {
  const auto& run = result.run;
  const auto& sum = result.summary;
  std::string text = fmt::format("Simulated {} request{} in {}", figure(sum.requests), sum.requests == 1 ? "" : "s",
                                 time_text(run.seconds));
  if (result.options.speedup != 1)
    text += fmt::format(", at a speed-up of {}x", result.options.speedup);
  text += ":\n";
  const auto line = [&](std::string_view name, const std::string& value) {
    text += fmt::format("  {:<11} {}\n", graph_file::printable(name), graph_file::printable(value));
  };
  if (result.capacity)
    line("Capacity", capacity_text(result));
  line("Attainment", fmt::format("{} ({})", percent_text(sum.attainment), slo_text(run.slo)));
  line("Requests", fmt::format("{} served, {} refused, {} failed, {} starved", figure(sum.served), figure(sum.refused),
                               figure(sum.failed), figure(sum.starved)));
  for (std::size_t index = 0; index < std::min(run.errors.size(), most_error_lines); ++index)
    line("", fmt::format("{}: {}", figure(run.errors[index].second), run.errors[index].first));
  line("TTFT", percentiles_text(sum.ttft_ms));
  line("ITL", percentiles_text(sum.itl_ms));
  line("Hit rate", percent_text(sum.hit_rate) + " of prompt tokens");
  line("GPU time", fmt::format("{} GPU-seconds, with {} output tokens in each", figure(run.gpu_seconds),
                               figure(run.gpu_seconds > 0 ? sum.output_tokens / run.gpu_seconds : 0)));
  for (std::size_t index = 0; index < run.pools.size(); ++index) {
    const auto [least, most] = replica_range(run, index);
    const auto& pool = run.pools[index];
    line(index == 0 ? "Workers" : "",
         fmt::format("{}: {}{} ready, timed by {}", pool.node, least == most ? "" : fmt::format("{} to ", least), most,
                     pool.timing));
  }
  if (!run.decisions.empty())
    line("Planner", fmt::format("{} decisions, listed by --json and --report", figure(run.decisions.size())));
  if (!run.faults.empty())
    line("Faults", fmt::format("{} injected, {} failovers", figure(run.faults.size()), figure(sum.failovers)));
  for (const auto& warning : warnings(result))
    text += fmt::format("Warning: {}.\n", graph_file::printable(warning));
  return text;
}

std::string as_json(const simulation& result) {
  const auto& run = result.run;
  const auto& sum = result.summary;
  const auto limit = [](auto value) { return value > 0 ? json(value) : json{}; };
  json out{{"simulated", true},
           {"seed", result.options.seed},
           {"speedup", result.options.speedup},
           {"requests", sum.requests},
           {"served", sum.served},
           {"refused", sum.refused},
           {"failed", sum.failed},
           {"starved", sum.starved},
           {"failovers", sum.failovers},
           {"attainment", sum.attainment},
           {"hit_rate", sum.hit_rate},
           {"ttft_ms", percentiles_json(sum.ttft_ms)},
           {"itl_ms", percentiles_json(sum.itl_ms)},
           {"seconds", thousandths(run.seconds)},
           {"gpu_seconds", thousandths(run.gpu_seconds)},
           {"requests_per_second", thousandths(requests_a_second(run))},
           {"input_tokens", std::llround(sum.input_tokens)},
           {"output_tokens", std::llround(sum.output_tokens)},
           {"slo",
            {{"ttft_ms", limit(run.slo.ttft_ms())},
             {"ttft_slowdown", limit(run.slo.ttft_slowdown())},
             {"itl_ms", limit(run.slo.itl_ms())}}}};
  if (const auto& found = result.capacity) {
    out["capacity_speedup"] = found->speedup;
    out["capacity_is_unbounded"] = found->is_unbounded;
    for (const auto& probe : found->probes)
      out["capacity_probes"].push_back({{"speedup", probe.speedup}, {"passed", probe.passed}});
  }
  add_lists(run, out);
  return dump_json(out) + "\n";
}

}  // namespace dynamo::report
