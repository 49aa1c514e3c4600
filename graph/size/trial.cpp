#include "graph/size/trial.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <optional>
#include <ranges>
#include <thread>
#include <utility>

#include "graph/sim/capacity.hpp"
#include "graph/sim/synthetic.hpp"
#include "graph/size/graph_text.hpp"

namespace dynamo::sizing {
namespace {

constexpr std::size_t layouts_of_each_kind = 2;
constexpr double hopeless_share = 0.8;  // Of the best estimate. Below it, only the first of a kind is tried.
constexpr unsigned most_threads = 8;

// The time of a run goes by its tokens. These bound those of a candidate's runs and of the winner's.
constexpr double trial_tokens = 2e5;
constexpr double winner_tokens = 1e7;
constexpr double weight_of_prompt_token = 0.05;

/// A part stands for the whole if its pools are matched at least this well.
constexpr double fair_part = 0.97;

// Each client sends about this many requests. The first half of a run settles, and in its last round the load ebbs.
constexpr std::uint32_t rounds = 4;
constexpr std::uint32_t least_requests = 32;
constexpr double ramp_in_requests = 1.5;

/// A trace that has fewer requests for each one in flight ends before the queues have built up.
constexpr double trace_rounds = 8;

constexpr double precision = 0.04;
constexpr double least_gain = 1.005;  // More clients that add less than this are only queueing.

double tokens_of_run(const problem& given, const estimate& whole) {
  return (given.trace ? trace_rounds : rounds) * whole.expected.concurrency(given.load) *
         (given.load.output + weight_of_prompt_token * given.load.input);
}

double scale_of(const plan& whole, const plan& part) {
  const double decoders = 1.0 * whole.decode.replicas / part.decode.replicas;
  return whole.prefill && part.prefill ? std::min(decoders, 1.0 * whole.prefill->replicas / part.prefill->replicas)
                                       : decoders;
}

/// The largest fair part that a run of `tokens` affords, or else the smallest. A trace is always played to its end.
trial choose_part(const problem& given, const estimate& candidate, double tokens) {
  const auto& whole = candidate.what;
  double share = tokens / tokens_of_run(given, candidate);
  if (given.trace)
    share = std::max(share, static_cast<double>(given.trace->requests.size()) /
                                (trace_rounds * candidate.expected.concurrency(given.load)));
  std::optional<plan> chosen;
  for (auto part = whole; const int count : std::views::iota(1, whole.decode.replicas + 1)) {
    if (chosen && count > share * whole.decode.replicas)
      break;
    part.decode.replicas = count;
    for (const int rounding : {whole.decode.replicas - 1, 0}) {
      if (part.prefill && whole.prefill)
        part.prefill->replicas = std::max((count * whole.prefill->replicas + rounding) / whole.decode.replicas, 1);
      if (scale_of(whole, part) * part.rate() >= fair_part * whole.rate())
        chosen = part;
    }
  }
  return {.candidate = candidate, .part = chosen.value_or(whole), .scale = scale_of(whole, chosen.value_or(whole))};
}

/// The rate of first tokens over that of arrivals, leaving out the slowest few.
double share_kept_up_with(const sim::run_result& run) {
  std::vector<double> answered;
  answered.reserve(run.requests.size());
  for (const auto& request : run.requests)
    answered.push_back(request.arrival + request.ttft);
  std::ranges::sort(answered);
  const auto most = answered.size() * 19 / 20;
  const double arrived = run.requests[most].arrival;
  return arrived > 0 ? arrived / std::max(answered[most] - answered.front(), arrived) : 1;
}

/// Seeks the most load for one part. A result has a rate of 0 if no load meets the targets.
class load_search {
public:
  using outcome = absl::StatusOr<trial>;

  load_search(const problem& given, trial setting, std::function<void(double)> progress)
      : given_{given}, setting_{std::move(setting)}, progress_{std::move(progress)} {}

  /// From the load that `guess` has on the whole candidate. Unless `may_rise`, it ends there if that passes.
  outcome run(const performance& guess, double concurrency, bool may_rise) {
    DYNAMO_ASSIGN_OR_RETURN(graph_, read_back(given_, trial_text(given_, setting_.candidate), setting_.part));
    if (given_.trace)
      return find_speedup(*given_.trace, guess.rate / setting_.scale, concurrency / setting_.scale);
    return find_clients(guess.rate / setting_.scale, concurrency / setting_.scale, may_rise);
  }

private:
  outcome find_speedup(const sim::trace& trace, double rate, double concurrency) const {
    const auto requests = static_cast<double>(trace.requests.size());
    auto result = setting_;
    result.load.copies = static_cast<std::uint32_t>(std::ceil(trace_rounds * concurrency / requests));
    const double plain_rate = sim::mean_rate(trace) * result.load.copies;
    auto options = result.load;
    options.speedup = std::stod(fmt::format("{:.3g}", rate / plain_rate));
    options.progress = progress_;
    DYNAMO_ASSIGN_OR_RETURN(const auto found, sim::find_capacity(graph_, trace, options, precision));
    if (found.speedup == 0)
      return setting_;
    result.load.speedup = found.speedup;
    note_figures(found.run, found.run.requests, result);
    // A loose target lets a short trace arrive faster than it is served.
    if (const double share = share_kept_up_with(found.run); share < 1 - precision) {
      options.speedup = std::stod(fmt::format("{:.3g}", found.speedup * share));
      DYNAMO_ASSIGN_OR_RETURN(const auto run, sim::simulate(graph_, trace, options));
      if (sim::summarize(run.requests).is_within_capacity())
        note_figures(run, run.requests, result);
      result.load.speedup = options.speedup;
    }
    result.simulated.rate = result.scale * plain_rate * result.load.speedup *
                            static_cast<double>(result.summary.served) / static_cast<double>(result.summary.requests);
    return result;
  }

  outcome find_clients(double rate, double concurrency, bool may_rise) const {
    auto best = setting_;
    double passed = 0;
    double failed = 0;
    double clients = std::max(std::round(concurrency), 1.0);
    for (double stride = 1 + precision;; stride *= stride) {
      DYNAMO_ASSIGN_OR_RETURN(auto tried, try_clients(static_cast<std::uint32_t>(clients),
                                                      ramp_in_requests * std::max(clients, concurrency) / rate));
      const bool gains = tried.simulated.rate > least_gain * best.simulated.rate;
      (gains ? passed : failed) = clients;
      if (gains)
        best = std::move(tried);
      if (failed == 0 && !may_rise)
        return best;
      if (failed == 0)
        clients = std::ceil(clients * stride);
      else if (passed == 0)
        clients = std::max(std::floor(clients / stride), 1.0);
      else
        clients = std::round(std::sqrt(passed * failed));
      if (failed > 0 && failed <= std::ceil(std::max(passed * (1 + 1.1 * precision), passed + 1)))
        return best;
    }
  }

  outcome try_clients(std::uint32_t clients, double ramp_seconds) const {
    auto result = setting_;
    result.load.clients = clients;
    result.load.ramp = std::min(std::ceil(ramp_seconds * 10) / 10, 86400.0);
    DYNAMO_ASSIGN_OR_RETURN(const auto load,
                            sim::synthesize({.requests = std::max(rounds * clients, least_requests),
                                             .input_tokens = static_cast<std::uint32_t>(given_.load.input),
                                             .output_tokens = static_cast<std::uint32_t>(given_.load.output)}));
    auto options = result.load;
    options.stops_when_beyond_capacity = true;
    options.progress = progress_;
    DYNAMO_ASSIGN_OR_RETURN(const auto run, sim::simulate(graph_, load, options));
    if (run.was_stopped || !sim::summarize(run.requests).is_within_capacity())
      return setting_;
    const auto settled = run.requests.size() / 2;
    note_figures(run, std::span{run.requests}.subspan(settled, run.requests.size() - settled - clients), result);
    const auto& steady = result.summary;
    // A refusal frees its client at once, which would count as throughput.
    if (!steady.is_within_capacity() || steady.served < steady.requests)
      return setting_;
    result.simulated.rate =
        result.scale * clients * 1000 / (steady.ttft_ms.mean + (given_.load.output - 1) * steady.itl_ms.mean);
    return result;
  }

  static void note_figures(const sim::run_result& run, std::span<const sim::request_outcome> counted, trial& into) {
    into.requests = static_cast<std::uint32_t>(run.requests.size());
    into.summary = sim::summarize(counted);
    into.simulated = {.ttft = into.summary.ttft_ms.p50 / 1000, .itl = into.summary.itl_ms.p50 / 1000};
  }

  const problem& given_;
  trial setting_;
  std::function<void(double)> progress_;
  pb::GraphSpec graph_;
};

/// The estimate knows only fixed chunks, so the best of each kind is also tried with the scheduler's own.
std::vector<estimate> choose_candidates(const survey& found) {
  double most = 0;
  for (const auto* ranks : {&found.aggregated, &found.disaggregated})
    most = std::max(most, ranks->best.empty() ? 0 : ranks->best.front().expected.rate);
  std::vector<estimate> chosen;
  for (const auto* ranks : {&found.aggregated, &found.disaggregated}) {
    for (std::size_t index = 0; index < std::min(ranks->best.size(), layouts_of_each_kind); ++index) {
      auto candidate = ranks->best[index];
      if (index > 0 && candidate.expected.rate < hopeless_share * most)
        break;
      chosen.push_back(candidate);
      if (index == 0 && !candidate.what.prefill) {
        candidate.what.decode.prefill_chunk = 0;
        chosen.push_back(candidate);
      }
    }
  }
  return chosen;
}

void rank(std::vector<trial>& trials) {
  std::erase_if(trials, [](const trial& one) { return one.simulated.rate == 0; });
  std::ranges::stable_sort(trials, std::greater{}, [](const trial& one) { return one.simulated.rate; });
}

absl::StatusOr<std::vector<trial>> try_candidates(const problem& given, const std::vector<estimate>& candidates,
                                                  const progress_report& progress) {
  std::vector<load_search::outcome> outcomes(candidates.size());
  std::atomic<std::size_t> begun = 0;
  std::atomic<std::size_t> ended = 0;
  std::mutex reporting;
  const auto report = [&](double /*share_of_a_run*/) {
    if (const std::unique_lock lock{reporting, std::try_to_lock}; lock && progress)
      progress("simulating the best layouts", static_cast<double>(ended) / static_cast<double>(candidates.size()));
  };
  const auto work = [&] {
    for (auto index = begun++; index < candidates.size(); index = begun++, ++ended) {
      const auto& expected = candidates[index].expected;
      outcomes[index] = load_search{given, choose_part(given, candidates[index], trial_tokens), report}.run(
          expected, expected.concurrency(given.load), /*may_rise=*/true);
    }
  };
  std::vector<std::jthread> threads(std::clamp(std::thread::hardware_concurrency(), 1U, most_threads));
  for (auto& thread : threads)
    thread = std::jthread{work};
  threads.clear();
  std::vector<trial> passed;
  for (auto& outcome : outcomes) {
    DYNAMO_ASSIGN_OR_RETURN(passed.emplace_back(), std::move(outcome));
  }
  rank(passed);
  return passed;
}

/// Replaces the figures of the leader's part with those of its whole graph where that is affordable, until one stays
/// in the lead.
absl::Status confirm_winner(const problem& given, std::vector<trial>& trials, const progress_report& progress) {
  const auto report = [&](double share) {
    if (progress)
      progress("simulating all of the winner", share);
  };
  while (!trials.empty() && !trials.front().is_whole()) {
    const auto& leader = trials.front();
    auto whole = choose_part(given, leader.candidate, winner_tokens);
    if (!whole.is_whole())
      break;
    const double concurrency =
        given.trace ? leader.simulated.concurrency(given.load) : leader.load.clients * leader.scale;
    load_search search{given, std::move(whole), report};
    DYNAMO_ASSIGN_OR_RETURN(trials.front(), search.run(leader.simulated, concurrency, /*may_rise=*/false));
    rank(trials);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<trial>> run_trials(const problem& given, const survey& found,
                                              const progress_report& progress) {
  const auto candidates = choose_candidates(found);
  DYNAMO_ASSIGN_OR_RETURN(auto trials, try_candidates(given, candidates, progress));
  DYNAMO_RETURN_IF_ERROR(confirm_winner(given, trials, progress));
  if (!trials.empty())
    return trials;
  const auto& [what, expected] = candidates.front();
  return make_error(
      absl::StatusCode::kResourceExhausted,
      "no layout of {} on {} meets the targets in the simulator, even at the lightest load, though {} was "
      "estimated at a mean TTFT of {:.0f}ms and an ITL of {:.1f}ms. Try looser targets or more {}s",
      given.model_name, given.devices_text(given.gpus), describe(what), expected.ttft * 1000, expected.itl * 1000,
      given.unit());
}

}  // namespace dynamo::sizing
