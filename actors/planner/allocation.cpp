#include "actors/planner/allocation.hpp"

#include <algorithm>
#include <limits>
#include <optional>

namespace dynamo {
namespace {

/// A replica moves only if that leaves its pool so much less loaded than the other was, or it would soon move back.
constexpr double clear_gain = 1.15;

/// How badly a pool with so many replicas needs another.
double pressure(const pool_claim& pool, std::uint32_t replicas) {
  if (replicas < pool.least)
    return std::numeric_limits<double>::infinity();
  constexpr double first_replica = 1e9;
  return replicas == 0 ? (pool.spares > 0 ? first_replica : 0) : pool.need / replicas;
}

class allocator {
public:
  allocator(std::span<const pool_claim> pools, std::uint64_t budget, const std::function<bool(role_switch)>& can_switch)
      : pools_{pools}, budget_{budget}, can_switch_{can_switch}, switched_(pools.size()) {
    for (const auto& pool : pools)
      counts_.push_back(pool.replicas);
  }

  allocation run() {
    std::vector<bool> is_stuck(pools_.size());
    while (const auto taker = neediest(is_stuck))
      is_stuck[*taker] = !switch_spare(*taker);
    for (std::size_t index = 0; index < pools_.size(); ++index)
      counts_[index] = std::min(counts_[index], pools_[index].kept);
    while (planned_gpus() > budget_) {
      const auto giver = best_off([](std::size_t) { return true; });
      if (!giver)
        break;
      --counts_[*giver];
    }
    is_stuck.assign(pools_.size(), false);
    while (const auto taker = neediest(is_stuck))
      is_stuck[*taker] = !grow(*taker);
    return {std::move(switches_), affordable_now()};
  }

private:
  double pressure_on(std::size_t index) const { return pressure(pools_[index], counts_[index]); }
  double pressure_without_one(std::size_t index) const { return pressure(pools_[index], counts_[index] - 1); }
  std::uint32_t after_switches(std::size_t index) const { return pools_[index].replicas + switched_[index]; }

  std::uint64_t planned_gpus() const {
    std::uint64_t gpus = 0;
    for (std::size_t index = 0; index < pools_.size(); ++index)
      gpus += std::uint64_t{counts_[index]} * pools_[index].gpus;
    return gpus;
  }

  std::optional<std::size_t> neediest(const std::vector<bool>& is_stuck) const {
    std::optional<std::size_t> best;
    for (std::size_t index = 0; index < pools_.size(); ++index)
      if (!is_stuck[index] && counts_[index] < pools_[index].wanted &&
          (!best || pressure_on(index) > pressure_on(*best)))
        best = index;
    return best;
  }

  template <class Filter>
  std::optional<std::size_t> best_off(Filter is_eligible) const {
    std::optional<std::size_t> best;
    for (std::size_t index = 0; index < pools_.size(); ++index)
      if (counts_[index] > pools_[index].least && is_eligible(index) &&
          (!best || pressure_without_one(index) < pressure_without_one(*best)))
        best = index;
    return best;
  }

  /// The giver keeps a replica that serves.
  bool may_switch(role_switch move) const {
    const auto& giver = pools_[move.from];
    return move.from != move.to && giver.gpus == pools_[move.to].gpus &&
           static_cast<int>(giver.ready) + std::min(switched_[move.from], 0) > 1 && switched_[move.from] <= 0 &&
           switched_[move.to] >= 0 && can_switch_(move);
  }

  void take(role_switch move) {
    --counts_[move.from];
    if (!may_switch(move))
      return;
    ++counts_[move.to];
    --switched_[move.from];
    ++switched_[move.to];
    switches_.push_back(move);
  }

  bool switch_spare(std::size_t taker) {
    const auto giver = best_off([&](std::size_t index) {
      const auto& pool = pools_[index];
      return std::min<int>(counts_[index], pool.ready + switched_[index]) > static_cast<int>(pool.spares) &&
             may_switch({index, taker});
    });
    if (giver)
      take({*giver, taker});
    return giver.has_value();
  }

  bool grow(std::size_t taker) {
    const auto before = std::tuple{counts_, switched_, switches_};
    const auto count = counts_[taker];
    while (counts_[taker] == count && planned_gpus() + pools_[taker].gpus > budget_) {
      const auto giver = best_off([&](std::size_t index) {
        return index != taker && clear_gain * pressure_without_one(index) < pressure_on(taker);
      });
      if (!giver) {
        std::tie(counts_, switched_, switches_) = before;
        return false;
      }
      take({*giver, taker});
    }
    counts_[taker] = count + 1;
    return true;
  }

  /// Puts off the starts that must wait for a drain.
  std::vector<std::uint32_t> affordable_now() {
    const auto planned = counts_;
    std::uint64_t held = 0;
    for (std::size_t index = 0; index < pools_.size(); ++index) {
      counts_[index] = std::min(planned[index], after_switches(index));
      held += std::uint64_t{after_switches(index) + pools_[index].leaving} * pools_[index].gpus;
    }
    std::vector<bool> is_done(pools_.size());
    while (const auto taker = neediest(is_done)) {
      is_done[*taker] = counts_[*taker] == planned[*taker] || held + pools_[*taker].gpus > budget_;
      if (!is_done[*taker]) {
        ++counts_[*taker];
        held += pools_[*taker].gpus;
      }
    }
    return counts_;
  }

  std::span<const pool_claim> pools_;
  std::uint64_t budget_;
  const std::function<bool(role_switch)>& can_switch_;
  std::vector<std::uint32_t> counts_;
  std::vector<int> switched_;  // Gained, or lost if negative.
  std::vector<role_switch> switches_;
};

}  // namespace

allocation allocate(std::span<const pool_claim> pools, std::uint64_t gpu_budget,
                    const std::function<bool(role_switch)>& can_switch) {
  return allocator{pools, gpu_budget, can_switch}.run();
}

}  // namespace dynamo
