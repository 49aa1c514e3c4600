#include "actors/router/policy.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

namespace dynamo {
namespace {

/// NVIDIA Dynamo's default credits for a block in these tiers, where one on the device has 1.
constexpr double host_credit = 0.75;
constexpr double disk_credit = 0.25;

/// Computing evicted tokens again holds others up too. At full weight a prefix that is much in demand spreads too late.
constexpr double share_held_up_by_eviction = 0.5;

/// The tokens to compute, less the credits. A peer earns none, or all workers would look alike.
double weighted_tokens(const candidate& option) {
  if (!option.has_lower_blocks())
    return option.new_tokens();
  return option.new_tokens() - (host_credit * option.host + disk_credit * option.disk) * option.wanted->block_size;
}

/// A policy that is a function of one candidate.
template <class Cost>
class cheapest final : public routing_policy {
public:
  explicit cheapest(Cost cost) : cost_{std::move(cost)} {}

  [[gnu::flatten]] void score(worker_task part, std::span<candidate> options,
                              const worker_table& /*workers*/) override {
    for (auto& option : options)
      option.cost = cost_(part, option);
  }

private:
  Cost cost_;
};

template <class Cost>
std::unique_ptr<routing_policy> by_cost(Cost cost) {
  return std::make_unique<cheapest<Cost>>(std::move(cost));
}

/// Sequences, with tokens as a fraction that decides between equal counts.
double load_of(const candidate& option) {
  const auto& load = option.worker->load;
  const double tokens = load.work.stream_context + load.work.prompt_tokens;
  return load.sequences + tokens / (tokens + 1e6);
}

/// LMetric: the prompt tokens that the worker would have to compute, times the size that its batch would have.
double product_of(worker_task part, const candidate& option) {
  const auto& load = option.worker->load;
  const double tokens = part == pb::Candidate::DECODE ? 1 : load.work.prompt_tokens + weighted_tokens(option);
  return tokens * (load.sequences + 1);
}

/// In blocks: `weight` times those to compute, plus those that would be active. As in NVIDIA Dynamo, a prefill worker
/// is judged by the first term alone and the decode worker after it by the second.
class dynamo_formula final : public routing_policy {
public:
  dynamo_formula(const pb::RouterSettings& settings, std::uint64_t seed)
      : weight_{settings.overlap_weight()}, temperature_{settings.temperature()}, random_{seed} {}

  void score(worker_task part, std::span<candidate> options, const worker_table& workers) override {
    double least = std::numeric_limits<double>::infinity();
    for (auto& option : options) {
      const auto& load = option.worker->load;
      const auto& wanted = *option.wanted;
      option.cost = 0;
      if (part != pb::Candidate::DECODE)
        option.cost += weight_ * (load.work.prompt_tokens + weighted_tokens(option)) / wanted.block_size;
      if (part == pb::Candidate::PREFILL)
        continue;
      option.cost += load.blocks * option.worker->staying + wanted.blocks();
      // Looking through a worker's sequences is slow, and is spared where no answer could make it the cheapest.
      if (wanted.explained || temperature_ > 0 || option.cost - option.overlap <= least)
        option.cost -= workers.shared_with_running(*option.worker, *wanted.chain, option.overlap);
      least = std::min(least, option.cost);
    }
  }

  const candidate& pick(std::span<const candidate> options) override {
    if (temperature_ == 0)
      return routing_policy::pick(options);
    const auto [least, most] = std::ranges::minmax(options, {}, &candidate::cost);
    const double spread = (most.cost - least.cost) * temperature_;
    odds_.clear();
    double sum = 0;
    for (const auto& option : options)
      odds_.push_back(sum += spread > 0 ? std::exp((least.cost - option.cost) / spread) : 1);
    const double drawn = std::uniform_real_distribution{0.0, sum}(random_);
    return options[std::ranges::lower_bound(odds_, drawn) - odds_.begin()];
  }

private:
  double weight_;
  double temperature_;
  std::mt19937_64 random_;
  std::vector<double> odds_;  // Running sums.
};

/// Work that is put on a worker holds up the sequences there. If those were simply counted, long prompts would gather
/// on the workers that have few, and have few because theirs are long. So each counts by its work against the mean.
class least_seconds final : public routing_policy {
public:
  [[gnu::flatten]] void score(worker_task part, std::span<candidate> options,
                              const worker_table& /*workers*/) override {
    std::int64_t sequences = 0;
    double seconds = 0;
    for (auto& option : options) {
      const auto& worker = *option.worker;
      const auto& work = worker.load.work;
      option.cost = worker.costs.of_prompts(work) + option.wanted->usual_output * worker.costs.of_streams(work);
      sequences += worker.load.sequences;
      seconds += option.cost;
    }
    const double sequences_a_second = seconds > 0 ? static_cast<double>(sequences) / seconds : 0;
    for (auto& option : options)
      option.cost = predict_seconds(part, option, option.cost * sequences_a_second);
  }
};

}  // namespace

restoration predict_restore(const candidate& option) {
  const auto& costs = option.worker->costs;
  const auto& wanted = *option.wanted;
  restoration result;
  const auto restore = [&](std::uint32_t blocks, double token_seconds) {
    const int tokens = static_cast<int>(blocks) * wanted.block_size;
    const int middle = option.cached_tokens() + result.tokens + tokens / 2;
    if (token_seconds >= costs.prompt_token + costs.prompt_context * middle)
      return 0;
    result.tokens += tokens;
    result.seconds += token_seconds * tokens;
    return tokens;
  };
  if (option.has_lower_blocks()) {
    restore(option.host, costs.host_token);
    restore(option.disk, costs.disk_token);
  }
  if (option.peer != 0)
    result.pulled_tokens = restore(option.peer, costs.peer_token + wanted.peer_disk_share * costs.disk_token);
  return result;
}

double predict_seconds(worker_task part, const candidate& option, double crowd) {
  const auto& worker = *option.worker;
  const auto& wanted = *option.wanted;
  const auto& costs = worker.costs;
  const auto& running = worker.load.work;
  const double streaming = costs.of_streams(running);

  // The step that gives the first token, or the last chunk.
  double seconds = costs.step + streaming;
  double evicted_tokens = std::max(option.new_tokens() - worker.free_blocks * wanted.block_size, 0);

  if (part == pb::Candidate::DECODE) {
    seconds += costs.transfer_token * option.new_tokens();
  } else {
    int first = option.cached_tokens();
    if (option.has_lower_blocks() || option.peer != 0) {
      const auto restored = predict_restore(option);
      first += restored.tokens;
      seconds += restored.seconds;
      // What its own tiers hold takes no new room. A second copy of a prefix uses up room even while some is free.
      if (option.has_lower_blocks())
        evicted_tokens -= (option.host + option.disk) * static_cast<double>(wanted.block_size);
      evicted_tokens = std::max(evicted_tokens, double{worker.filled} * restored.pulled_tokens);
    }
    step_work prompt;
    prompt.add_prompt(first, wanted.tokens);
    // It waits for the prompts before it, and every stream waits for it.
    seconds += costs.of_prompts(running) + costs.of_prompts(prompt) * (1 + crowd);
  }
  seconds += worker.eviction_risk * costs.prompt_token * evicted_tokens * (1 + share_held_up_by_eviction * crowd);
  if (part != pb::Candidate::PREFILL) {
    step_work stream;
    stream.add_stream(wanted.tokens);
    // Each of its steps is longer for the other streams, and each of theirs for it.
    seconds += wanted.expected_output * worker.staying * (streaming + costs.of_streams(stream) * crowd);
  }
  return seconds;
}

const candidate& routing_policy::pick(std::span<const candidate> options) {
  const auto* best = options.data();
  double least = best->cost;
  for (const auto& option : options) {
    if (option.cost < least || (option.cost == least && option.worker->last_booking < best->worker->last_booking)) {
      best = &option;
      least = option.cost;
    }
  }
  return *best;
}

absl::StatusOr<std::unique_ptr<routing_policy>> make_routing_policy(const pb::RouterSettings& settings,
                                                                    std::uint64_t seed) {
  const auto& name = settings.policy();
  if (name == "cost")
    return std::make_unique<least_seconds>();
  if (name == "round-robin")
    return by_cost([](worker_task, const candidate&) { return 0.0; });
  if (name == "random")
    return by_cost([random = std::mt19937_64{seed}](worker_task, const candidate&) mutable {
      return std::uniform_real_distribution{}(random);
    });
  if (name == "least-loaded")
    return by_cost([](worker_task, const candidate& option) { return load_of(option); });
  if (name == "product")
    return by_cost([](worker_task part, const candidate& option) { return product_of(part, option); });
  if (name == "dynamo")
    return std::make_unique<dynamo_formula>(settings, seed);
  return invalid("there is no routing policy '{}'", name);
}

}  // namespace dynamo
