#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "graph/report/simulation.hpp"

namespace dynamo::report {
namespace {

using outcome = sim::request_outcome;
using rows = std::vector<std::vector<std::string>>;

constexpr std::size_t most_windows = 120;
constexpr std::size_t window_requests = 50;  // On average. Fewer would plot mostly noise.
constexpr std::size_t distribution_points = 200;
constexpr std::size_t most_rows = 500;
constexpr std::size_t most_marked_faults = 30;
constexpr double gap = std::numeric_limits<double>::quiet_NaN();
constexpr int green = 2;
constexpr int red = 3;

/// Of all the requests, the share whose measure is at most x. Those that have none keep it from reaching 100%.
series distribution(std::vector<float> values, std::size_t requests) {
  std::ranges::sort(values);
  series curve{.style = mark::steps};
  const auto count = std::min(values.size(), distribution_points);
  if (count > 0)
    curve.points.push_back({values.front(), 0});
  for (std::size_t step = 1; step <= count; ++step) {
    const auto rank = step * values.size() / count;
    curve.points.push_back({values[rank - 1], 100.0 * static_cast<double>(rank) / static_cast<double>(requests)});
  }
  return curve;
}

std::vector<plot> distributions(const sim::run_result& run) {
  std::vector<float> ttfts;
  std::vector<float> shares;
  std::vector<float> itls;
  for (const auto& request : run.requests) {
    if (request.how != outcome::end::served)
      continue;
    ttfts.push_back(request.ttft * 1000);
    shares.push_back(request.ttft / request.ttft_limit);
    if (request.output_tokens > 1)
      itls.push_back(request.itl * 1000);
  }
  const axis share{.label = "% of requests", .most = 100};
  const auto streams = itls.size() + run.requests.size() - ttfts.size();
  plot ttft{"Time to first token", {"ms", true}, share, {distribution(std::move(ttfts), run.requests.size())}};
  plot itl{"Mean inter-token latency", {"ms", true}, share, {distribution(std::move(itls), streams)}};
  if (run.slo.ttft_ms() > 0)
    ttft.rules = {
        {true, static_cast<double>(run.slo.ttft_ms()), run.slo.ttft_slowdown() > 0 ? "SLO for short prompts" : "SLO"}};
  if (run.slo.itl_ms() > 0)
    itl.rules = {{true, static_cast<double>(run.slo.itl_ms()), "SLO"}};
  if (run.slo.ttft_slowdown() == 0)
    return {ttft, itl};
  return {ttft,
          itl,
          {"Time to first token against each request's own limit",
           {"multiple of the limit", true},
           share,
           {distribution(std::move(shares), run.requests.size())},
           {{true, 1, "SLO"}, {true, sim::starvation_factor, "starved"}}}};
}

/// Plots that share one axis of time.
class time_plots {
public:
  explicit time_plots(const sim::run_result& run) : run_{run} {
    if (run.seconds > 180)
      unit_ = run.seconds > 3 * 3600 ? time_unit{3600, "hours"} : time_unit{60, "minutes"};
    const double last = run.requests.back().arrival;
    const auto count = last > 0 ? std::clamp<std::size_t>(run.requests.size() / window_requests, 1, most_windows) : 1;
    window_seconds_ = (last > 0 ? last : run.seconds) / static_cast<double>(count);
    for (std::span rest{run.requests}; windows_.size() < count;) {
      const double end = windows_.size() + 1 < count ? window_seconds_ * static_cast<double>(windows_.size() + 1)
                                                     : std::numeric_limits<double>::infinity();
      const std::size_t size = std::ranges::lower_bound(rest, end, {}, &outcome::arrival) - rest.begin();
      windows_.push_back(sim::summarize(rest.first(size)));
      rest = rest.subspan(size);
    }
  }

  /// By when the requests arrived.
  std::vector<plot> of_requests() const {
    const auto rate = [&](std::size_t requests) { return static_cast<double>(requests) / window_seconds_; };
    const auto percent = [](double share, std::size_t among) { return among > 0 ? 100 * share : gap; };
    const auto latency = [&](const char* title, sim::percentiles sim::summary::* which) {
      return frame(title, {"ms", true},
                   {windowed("p50", [&](const auto& sum) { return (sum.*which).p50; }),
                    windowed("p99", [&](const auto& sum) { return (sum.*which).p99; })});
    };
    auto load = frame("Load", {"requests/s"}, {windowed("", [&](const auto& sum) { return rate(sum.requests); })});
    if (!run_.errors.empty()) {
      load.data[0].name = "arrived";
      load.data.push_back(
          windowed("refused or failed", [&](const auto& sum) { return rate(sum.refused + sum.failed); }));
      load.data[1].colour = red;
    }
    const auto tokens = [&](const char* name, double sim::summary::* which) {
      return windowed(name, [&](const auto& sum) { return sum.*which / window_seconds_; });
    };
    return {load,
            frame("Tokens served", {"tokens/s", true},
                  {tokens("prompt", &sim::summary::input_tokens), tokens("output", &sim::summary::output_tokens)}),
            frame("Attainment", {.label = "% of requests", .most = 100},
                  {windowed("", [&](const auto& sum) { return percent(sum.attainment, sum.requests); })}),
            latency("Time to first token", &sim::summary::ttft_ms),
            latency("Mean inter-token latency", &sim::summary::itl_ms),
            frame("Hit rate", {.label = "% of prompt tokens", .most = 100},
                  {windowed("", [&](const auto& sum) { return percent(sum.hit_rate, sum.served); })})};
  }

  std::vector<plot> of_the_graph() const {
    auto replicas = frame("Replicas", {.label = "replicas", .is_whole = true}, {});
    auto kv = frame("KV cache held by requests", {.label = "% of blocks", .most = 100}, {});
    auto active = frame("Requests on workers", {.label = "requests", .is_whole = true}, {});
    for (std::size_t pool = 0; pool < run_.pools.size(); ++pool) {
      const auto& node = run_.pools[pool].node;
      replicas.data.push_back(sampled(node, mark::steps, [&](const auto& at) { return at.pools[pool].ready; }));
      kv.data.push_back(sampled(node, mark::line, [&](const auto& at) { return 100 * at.pools[pool].kv_usage; }));
      active.data.push_back(sampled(node, mark::line, [&](const auto& at) { return at.pools[pool].active_requests; }));
    }
    auto changing = sampled("starting or draining", mark::steps, [](const sim::timeline_point& at) {
      double count = 0;
      for (const auto& pool : at.pools)
        count += pool.starting + pool.draining;
      return count;
    });
    changing.colour = -1;
    if (std::ranges::any_of(changing.points, [](const point& at) { return at.y > 0; }))
      replicas.data.push_back(std::move(changing));
    return {frame("Queue", {.label = "requests in routers", .is_whole = true},
                  {sampled("", mark::line, [](const auto& at) { return at.queued_requests; })}),
            replicas, active, kv};
  }

private:
  struct time_unit {
    double seconds = 1;
    const char* name = "seconds";
  };

  plot frame(std::string title, axis y, std::vector<series> data) const {
    plot made{
        std::move(title), {.label = unit_.name, .most = run_.seconds / unit_.seconds}, std::move(y), std::move(data)};
    if (run_.faults.size() <= most_marked_faults)
      for (const auto& fault : run_.faults)
        made.rules.push_back({true, fault.seconds / unit_.seconds});
    return made;
  }

  series windowed(std::string name, const std::function<double(const sim::summary&)>& measure) const {
    series made{std::move(name), windows_.size() < 10 ? mark::line_and_dots : mark::line};
    for (double middle = 0.5; const auto& window : windows_)
      made.points.push_back({middle++ * window_seconds_ / unit_.seconds, measure(window)});
    return made;
  }

  series sampled(std::string name, mark style, const std::function<double(const sim::timeline_point&)>& measure) const {
    series made{std::move(name), style};
    for (const auto& at : run_.timeline)
      made.points.push_back({at.seconds / unit_.seconds, measure(at)});
    return made;
  }

  const sim::run_result& run_;
  time_unit unit_;
  double window_seconds_ = 0;
  std::vector<sim::summary> windows_;
};

plot search_plot(const capacity_search& search) {
  plot made{"The search for capacity",
            {.label = "run", .is_whole = true},
            {"speed-up", true},
            {{"passed", mark::dots, {}, green}, {"failed", mark::dots, {}, red}},
            {{false, search.speedup}}};
  for (double number = 1; const auto& probe : search.probes)
    made.data[probe.passed ? 0 : 1].points.push_back({number++, probe.speedup, fmt::format("{}x", probe.speedup)});
  return made;
}

std::vector<tile> headline(const simulation& result) {
  const auto& sum = result.summary;
  const auto latency = [](const char* name, const sim::percentiles& ms) {
    return ms.max > 0 ? tile{name, time_text(ms.p50 / 1000), "p99 " + time_text(ms.p99 / 1000)} : tile{name, "none"};
  };
  std::vector<tile> tiles{{"Attainment", percent_text(sum.attainment), figure(sum.starved) + " starved"},
                          {"Requests", figure(sum.requests), figure(sum.refused + sum.failed) + " not served"},
                          latency("Median TTFT", sum.ttft_ms),
                          latency("Median ITL", sum.itl_ms),
                          {"Hit rate", percent_text(sum.hit_rate), "of prompt tokens"},
                          {"GPU-seconds", figure(result.run.gpu_seconds), "in " + time_text(result.run.seconds)}};
  if (const auto& found = result.capacity; found && found->speedup > 0 && !found->is_unbounded)
    tiles.insert(tiles.begin(), {"Capacity", fmt::format("{}x", found->speedup),
                                 figure(requests_a_second(result.run)) + " requests/s"});
  return tiles;
}

std::string clock_text(double seconds) {
  const auto whole = std::llround(seconds);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

void add_list(page& out, std::string_view title, const std::vector<std::string>& header, rows all) {
  if (all.empty())
    return;
  out.heading(title);
  if (all.size() > most_rows)
    out.paragraph(fmt::format("The first {} of {}. --json lists all.", most_rows, figure(all.size())));
  all.resize(std::min(all.size(), most_rows));
  out.table(header, all);
}

void add_lists(page& out, const sim::run_result& run) {
  rows errors;
  for (const auto& [cause, requests] : run.errors)
    errors.push_back({figure(requests), cause});
  add_list(out, "Requests that were not served", {"Requests", "Cause"}, std::move(errors));
  rows decisions;
  for (const auto& [seconds, what] : run.decisions)
    decisions.push_back({clock_text(seconds), what.node, fmt::format("{} to {}", what.before, what.after),
                         fmt::format("{}{}{}", what.is_advice ? "Advice only: " : "", what.reason,
                                     what.switched_from.empty() ? "" : " (a worker of " + what.switched_from + ")")});
  add_list(out, "Planner decisions", {"Time", "Node", "Replicas", "Reason"}, std::move(decisions));
  rows faults;
  for (const auto& fault : run.faults)
    faults.push_back({clock_text(fault.seconds), fault.node, fault.hangs ? "A worker hangs" : "A worker is killed"});
  add_list(out, "Injected faults", {"Time", "Node", "Fault"}, std::move(faults));
  rows pools;
  for (const auto& pool : run.pools)
    pools.push_back({pool.node, figure(pool.gpus_each), pool.timing});
  add_list(out, "Workers", {"Node", "GPUs each", "Timing"}, std::move(pools));
}

}  // namespace

std::string as_html(const simulation& result) {
  const auto& run = result.run;
  page out{"Simulation of " + result.graph};
  out.paragraph(fmt::format("Every figure on this page is simulated. SLO: {}.", slo_text(run.slo)));
  if (result.capacity)
    out.paragraph(
        fmt::format("Capacity: {}. The plots show the run at {}x.", capacity_text(result), result.options.speedup));
  for (const auto& warning : warnings(result))
    out.warning(fmt::format("Warning: {}.", warning));
  out.tiles(headline(result));

  out.heading("Against the SLO");
  out.paragraph(
      "Each curve gives the share of requests at or below a value. Those that were not served keep it under 100%.");
  auto overall = distributions(run);
  if (result.capacity)
    overall.push_back(search_plot(*result.capacity));
  out.plots(overall);

  out.heading("Over time");
  const bool marks_faults = !run.faults.empty() && run.faults.size() <= most_marked_faults;
  out.paragraph(fmt::format("Requests count at the time of their arrival.{}",
                            marks_faults ? " Dashed lines are injected faults." : ""));
  const time_plots over_time{run};
  auto plots = over_time.of_requests();
  std::ranges::move(over_time.of_the_graph(), std::back_inserter(plots));
  out.plots(plots);
  add_lists(out, run);

  out.heading("Command");
  out.code(result.command);
  return out.html();
}

}  // namespace dynamo::report
