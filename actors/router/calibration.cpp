#include "actors/router/calibration.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <utility>

#include "engine/timing/step_fit.hpp"

namespace dynamo {
namespace {

constexpr double real_difference = 1.5;
constexpr std::chrono::seconds measurement_life{30};

/// Terms that are measured together.
struct cost_part {
  bool (*is_measured)(const pb::StepCosts&);
  void (*copy)(const pb::StepCosts&, worker_costs&);
  double (*typical_seconds)(const worker_costs&);
  bool may_stand_out;
};

template <double (pb::StepCosts::*Reported)() const, double worker_costs::* Used>
constexpr cost_part rate(bool may_stand_out) {
  return {[](const pb::StepCosts& from) { return (from.*Reported)() > 0; },
          [](const pb::StepCosts& from, worker_costs& to) { to.*Used = (from.*Reported)(); },
          [](const worker_costs& costs) { return costs.*Used; }, may_stand_out};
}

constexpr std::array parts{
    cost_part{[](const pb::StepCosts& from) { return from.has_steps(); },
              [](const pb::StepCosts& from, worker_costs& to) {
                to.step = from.step();
                to.stream = from.stream();
                to.stream_context = from.stream_context();
              },
              [](const worker_costs& costs) { return costs.of({.streams = 4, .stream_context = 2048}); }, true},
    cost_part{[](const pb::StepCosts& from) { return from.has_prompts(); },
              [](const pb::StepCosts& from, worker_costs& to) {
                to.prompt_token = from.prompt_token();
                to.prompt_context = from.prompt_context();
              },
              [](const worker_costs& costs) { return costs.of_prompts({.prompt_tokens = 1, .prompt_context = 256}); },
              true},
    rate<&pb::StepCosts::host_token, &worker_costs::host_token>(true),
    rate<&pb::StepCosts::disk_token, &worker_costs::disk_token>(true),
    // These depend on the sender as much as on this worker.
    rate<&pb::StepCosts::transfer_token, &worker_costs::transfer_token>(false),
    rate<&pb::StepCosts::peer_token, &worker_costs::peer_token>(false),
};

/// Restores that have not been measured, as shares of the time to compute a token.
constexpr std::array guesses{std::pair{&worker_costs::host_token, 0.01}, std::pair{&worker_costs::peer_token, 0.02},
                             std::pair{&worker_costs::disk_token, 0.04}};

struct sample {
  double seconds = 0;
  const pb::StepCosts* costs = nullptr;
};

sample sample_of(const cost_part& part, const pb::StepCosts& reported) {
  worker_costs costs;
  part.copy(reported, costs);
  return {part.typical_seconds(costs), &reported};
}

/// Of an even number the lower, so that a worker that has not been measured is tried.
std::map<std::string_view, sample> medians(const cost_part& part, std::span<const measurement> workers,
                                           std::string measurement::* key) {
  std::map<std::string_view, std::vector<sample>> groups;
  for (const auto& worker : workers)
    if (part.is_measured(worker.costs))
      groups[worker.*key].push_back(sample_of(part, worker.costs));
  std::map<std::string_view, sample> result;
  for (auto& [name, samples] : groups) {
    const auto middle = samples.begin() + (std::ssize(samples) - 1) / 2;
    std::ranges::nth_element(samples, middle, {}, &sample::seconds);
    result[name] = *middle;
  }
  return result;
}

}  // namespace

std::vector<worker_costs> calibrate(std::span<const measurement> workers, time_point now) {
  std::vector<worker_costs> result(workers.size(), {step_fit::typical});
  for (const auto& part : parts) {
    auto by_node = medians(part, workers, &measurement::node);
    auto by_model = medians(part, workers, &measurement::model);
    if (by_model.empty())
      continue;
    for (std::size_t index = 0; index < workers.size(); ++index) {
      const auto& worker = workers[index];
      auto used = by_node[worker.node].costs != nullptr ? by_node[worker.node] : by_model[worker.model];
      if (part.may_stand_out && part.is_measured(worker.costs) && now - worker.heard < measurement_life) {
        const auto own = sample_of(part, worker.costs);
        if (own.seconds > real_difference * used.seconds || used.seconds > real_difference * own.seconds)
          used = own;
      }
      if (used.costs != nullptr)
        part.copy(*used.costs, result[index]);
    }
  }
  for (auto& costs : result)
    for (const auto& [term, share] : guesses)
      if (costs.*term == 0)
        costs.*term = share * costs.prompt_token;
  return result;
}

}  // namespace dynamo
