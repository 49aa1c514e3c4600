#include "graph/profile/survey.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iterator>
#include <map>
#include <random>
#include <utility>

namespace dynamo::profiling {
namespace {

constexpr int shortest_prompt = 16;
constexpr int longest_prompt = 32768;
constexpr int most_rounds = 7;
constexpr unsigned common_vocabulary = 256;

// After a prompt or a step that takes such a share of the whole time, none that is larger is tried.
constexpr double long_prompt_share = 1.0 / 32;
constexpr double long_step_share = 1.0 / 400;
constexpr std::size_t fewest_sizes = 3;

template <class Timed>
Timed median_of(std::vector<Timed> rounds) {
  std::ranges::sort(rounds, {}, &Timed::seconds);
  return rounds[(rounds.size() - 1) / 2];
}

class surveyor {
public:
  surveyor(stopwatch& watch, const survey_limits& limits, const std::function<void(double)>& progress)
      : watch_{watch}, limits_{limits}, progress_{progress} {}

  absl::StatusOr<timings> run() {
    const auto warm_up = fresh_prompt(shortest_prompt);
    if (!fits({&warm_up, 1}))
      return invalid("the worker's context or its KV pool is too small to time; it needs room for {} tokens",
                     shortest_prompt + stopwatch::most_steps + limits_.block_size);
    DYNAMO_RETURN_IF_ERROR(watch_.time_steps({&warm_up, 1}).status());
    timings result;
    do {
      DYNAMO_ASSIGN_OR_RETURN(const auto cached, time_prompts(result.rounds == 0));
      DYNAMO_RETURN_IF_ERROR(time_contexts(cached));
      DYNAMO_RETURN_IF_ERROR(time_batches(result.rounds == 0));
      ++result.rounds;
    } while (result.rounds < most_rounds && elapsed() * (result.rounds + 1) / result.rounds <= limits_.seconds);
    for (const auto& [tokens, rounds] : prompts_)
      result.prompts.push_back(median_of(rounds));
    for (const auto& [shape, rounds] : steps_)
      result.steps.push_back(median_of(rounds));
    return result;
  }

private:
  double elapsed() const { return to_seconds(std::chrono::steady_clock::now() - began_); }

  prompt fresh_prompt(int tokens) {
    prompt made(tokens);
    std::ranges::generate(made, [this] { return static_cast<token_id>(random_() % common_vocabulary); });
    return made;
  }

  bool fits(std::span<const prompt> batch) const {
    std::int64_t tokens = 0;
    for (const auto& each : batch) {
      if (std::ssize(each) + stopwatch::most_steps >= limits_.context_tokens)
        return false;
      tokens += std::ssize(each) + stopwatch::most_steps + limits_.block_size;
    }
    return tokens <= limits_.pool_tokens && std::ssize(batch) <= limits_.max_batch;
  }

  /// Returns the prompts, shortest first. The first round settles how long they get.
  absl::StatusOr<std::vector<prompt>> time_prompts(bool is_first_round) {
    // This waits out the step that the streams before were cancelled in.
    DYNAMO_RETURN_IF_ERROR(watch_.time_first_token(fresh_prompt(1)).status());
    std::vector<prompt> timed;
    for (int tokens = shortest_prompt; tokens <= longest_prompt; tokens *= 2) {
      auto next = fresh_prompt(tokens);
      if (is_first_round ? !fits({&next, 1}) : !prompts_.contains(tokens))
        break;
      DYNAMO_ASSIGN_OR_RETURN(const double seconds, watch_.time_first_token(next));
      prompts_[tokens].push_back({.tokens = static_cast<double>(tokens),
                                  .seconds = seconds,
                                  .steps = std::ceil(static_cast<double>(tokens) / limits_.chunk_tokens)});
      timed.push_back(std::move(next));
      progress_(elapsed() / limits_.seconds);
      if (is_first_round && timed.size() >= fewest_sizes && seconds > long_prompt_share * limits_.seconds)
        break;
    }
    return timed;
  }

  /// The prompts just timed are in the cache, so long contexts cost nothing more. Streams that shared one prefix would
  /// be as cheap, but would find one another's KV in the processor's caches.
  absl::Status time_contexts(std::span<const prompt> cached) {
    for (const std::size_t size : {1, 2, 4, 8})
      if (const auto batch = cached.last(std::min(size, cached.size())); fits(batch))
        DYNAMO_RETURN_IF_ERROR(time_batch(batch).status());
    return absl::OkStatus();
  }

  absl::Status time_batches(bool is_first_round) {
    for (std::size_t size = 1; is_first_round || size <= largest_batch_; size *= 2) {
      while (short_prompts_.size() < size)
        short_prompts_.push_back(fresh_prompt(shortest_prompt));
      const auto batch = std::span<const prompt>{short_prompts_}.first(size);
      if (!fits(batch))
        break;
      DYNAMO_ASSIGN_OR_RETURN(const double seconds, time_batch(batch));
      largest_batch_ = std::max(largest_batch_, size);
      if (is_first_round && size >> (fewest_sizes - 1) > 0 && seconds > long_step_share * limits_.seconds)
        break;
    }
    return absl::OkStatus();
  }

  /// Seconds for a step, or 0 if the streams could not be kept side by side.
  absl::StatusOr<double> time_batch(std::span<const prompt> batch) {
    const auto step = watch_.time_steps(batch);
    progress_(elapsed() / limits_.seconds);
    if (absl::IsOutOfRange(step.status()))
      return 0;
    DYNAMO_RETURN_IF_ERROR(step.status());
    steps_[{batch.back().size(), batch.size()}].push_back(*step);
    return step->seconds;
  }

  stopwatch& watch_;
  const survey_limits& limits_;
  const std::function<void(double)>& progress_;
  time_point began_ = std::chrono::steady_clock::now();
  std::mt19937_64 random_{random_id()};
  std::vector<prompt> short_prompts_;
  std::size_t largest_batch_ = 0;
  std::map<int, std::vector<timed_prompt>> prompts_;
  std::map<std::pair<std::size_t, std::size_t>, std::vector<timed_step>> steps_;  // By longest prompt, then by size.
};

}  // namespace

absl::StatusOr<timings> survey(stopwatch& watch, const survey_limits& limits,
                               const std::function<void(double)>& progress) {
  return surveyor{watch, limits, progress}.run();
}

}  // namespace dynamo::profiling
