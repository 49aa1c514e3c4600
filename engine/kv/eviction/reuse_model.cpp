#include "engine/kv/eviction/reuse_model.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <ranges>

namespace dynamo {
namespace {

constexpr int fraction_bits = 1;
constexpr int bins_per_octave = 1 << fraction_bits;

// How many reuses it takes for a class's own record to count as much as its parent's: over all ages, and in one bin.
constexpr float level_evidence = 4;
constexpr float shape_evidence = 4;

// What has been learnt counts for little until there have been about this many reuses.
constexpr float trust_evidence = 32;

// Whatever has been learnt, a block is given this chance of reuse while its age grows by a factor of e.
constexpr float recency_chance = 0.002F;

// The least doubt in a density, and the number of later reuses at which it is greater by one.
constexpr float least_doubt = 1.5F;
constexpr float doubt_evidence = 500;

std::uint64_t start_of(int bin) {
  if (bin < bins_per_octave)
    return bin;
  return static_cast<std::uint64_t>(bins_per_octave + bin % bins_per_octave) << (bin / bins_per_octave - 1);
}

template <class Curve>
float sum_of(const Curve& values) {
  return std::accumulate(values.begin(), values.end(), 0.0F);
}

}  // namespace

int reuse_model::bin_of(std::uint64_t age) {
  const int shift = std::max(static_cast<int>(std::bit_width(age)) - 1 - fraction_bits, 0);
  return std::min(shift * bins_per_octave + static_cast<int>(age >> shift), bins - 1);
}

reuse_model::reuse_model() : classes_{{.parent = own, .root = own}, {.parent = shared, .root = shared}} {
  for (int trait = 0; trait < shared_traits; ++trait)
    refine(shared, trait);
}

reuse_model::class_id reuse_model::refine(class_id parent, int trait) {
  if (classes_[parent].children.at(trait) == 0) {
    classes_[parent].children[trait] = static_cast<class_id>(classes_.size());
    classes_.push_back({.parent = parent, .root = classes_[parent].root, .density = classes_[parent].density});
  }
  return classes_[parent].children[trait];
}

/// A life table, drawn towards the parent's by a gamma prior whose mean is the parent's hazard times a factor.
reuse_model::curve reuse_model::hazard_of(const block_class& seen, const curve* parent) {
  curve exposed{};
  float reached = 0;
  for (int bin = bins - 1; bin >= 0; --bin) {
    reached += seen.ended[bin];
    exposed[bin] = reached - (seen.ended[bin] - seen.reused[bin]) / 2;
  }
  curve hazard{};
  if (parent == nullptr) {
    for (int bin = 0; bin < bins; ++bin)
      hazard[bin] = seen.reused[bin] / (exposed[bin] + 1);
    return hazard;
  }
  const float expected = std::inner_product(exposed.begin(), exposed.end(), parent->begin(), 0.0F);
  const float factor = (sum_of(seen.reused) + level_evidence) / (expected + level_evidence);
  for (int bin = 0; bin < bins; ++bin) {
    const float prior = std::min(factor * (*parent)[bin], 1.0F);
    hazard[bin] = prior * (seen.reused[bin] + shape_evidence) / (prior * exposed[bin] + shape_evidence);
  }
  return hazard;
}

/// The Gittins index. The best stay from a bin on takes in each later stay that is denser than itself.
reuse_model::curve reuse_model::density_of(const curve& hazard, float trust) {
  struct stay {
    float hits;  // Also the chance that it ends early.
    float time;
  };
  std::array<stay, bins> later{};
  int count = 0;
  curve density{};
  for (int bin = bins - 1; bin >= 0; --bin) {
    stay best{hazard[bin], static_cast<float>(start_of(bin + 1) - start_of(bin)) * (1 - hazard[bin] / 2)};
    while (count > 0 && later[count - 1].hits * best.time > best.hits * later[count - 1].time) {
      const auto next = later[--count];
      best = {best.hits + (1 - best.hits) * next.hits, best.time + (1 - best.hits) * next.time};
    }
    later[count++] = best;
    density[bin] = trust * best.hits / best.time;
  }
  return density;
}

void reuse_model::fit() {
  for (const auto& child : classes_ | std::views::drop(2) | std::views::reverse) {
    auto& parent = classes_[child.parent];
    for (int bin = 0; bin < bins; ++bin) {
      parent.reused[bin] += child.reused[bin];
      parent.ended[bin] += child.ended[bin];
    }
  }
  std::array<float, 2> trust{};
  for (const auto root : {own, shared}) {
    const float reuses = sum_of(classes_[root].reused);
    std::partial_sum(classes_[root].reused.rbegin(), classes_[root].reused.rend(), later_reuses_[root].rbegin());
    trust[root] = reuses * reuses / ((reuses + trust_evidence) * (reuses + trust_evidence));
  }
  curve best_own{};
  for (auto& each : classes_) {
    const auto& parent = classes_[each.parent];
    each.hazard = hazard_of(each, &parent == &each ? nullptr : &parent.hazard);
    each.density = density_of(each.hazard, trust[each.root]);
    each.reused = each.ended = {};
    if (each.root == own)
      std::ranges::transform(best_own, each.density, best_own.begin(), std::ranges::max);
  }
  // A shared block is worth no less than any that may follow it, and those are at least as old.
  std::partial_sum(best_own.rbegin(), best_own.rend(), best_own.rbegin(), std::ranges::max);
  for (auto& each : classes_)
    if (each.root == shared)
      std::ranges::transform(each.density, best_own, each.density.begin(), std::ranges::max);
}

float reuse_model::density(class_id which, std::uint64_t age) const {
  return classes_[which].density[bin_of(age)] + recency_chance / static_cast<float>(age + 1);
}

float reuse_model::doubt(class_id which, std::uint64_t age) const {
  return least_doubt + doubt_evidence / (1 + later_reuses_[classes_[which].root][bin_of(age)]);
}

}  // namespace dynamo
