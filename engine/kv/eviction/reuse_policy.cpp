#include "engine/kv/eviction/reuse_policy.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "engine/kv/eviction/block_queue.hpp"
#include "engine/kv/eviction/sequence_history.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {
namespace {

// A block's claim is multiplied by two to the power of its sequence's boost.
constexpr int min_boost = -2;
constexpr int max_boost = 5;

int boost_of(const pb::Hints& hints) {
  if (hints.strict_priority() > 0)
    return max_boost;
  if (hints.priority() > 0)
    return std::min(2 + std::ilogb(1 + hints.priority()), max_boost);
  return hints.priority() < 0 ? min_boost : 0;
}

/// What this policy keeps in a `block_use`. The time has the top bits, so that `when` still orders uses.
struct use_fields {
  static constexpr int most_blocks = 0xffff;

  std::uint64_t time = 0;  // 48 bits of microseconds last for eight years.
  chain_claim claim;

  static std::uint64_t time_of(std::uint64_t when) { return when >> 16; }

  static use_fields of(const block_use& use) {
    return {.time = time_of(use.when),
            .claim = {.shared_class = static_cast<reuse_model::class_id>(use.when >> 13 & 0x7),
                      .own_class = static_cast<reuse_model::class_id>(use.when >> 3 & 0x3ff),
                      .boost = static_cast<int>(use.when & 0x7) + min_boost,
                      .shared_blocks = static_cast<int>(use.kind >> 16),
                      .prompt_blocks = static_cast<int>(use.kind & most_blocks)}};
  }

  block_use packed() const {
    const auto traits = claim.shared_class << 13 | claim.own_class << 3 | (claim.boost - min_boost);
    const auto limited = [](int blocks) { return static_cast<std::uint32_t>(std::min(blocks, most_blocks)); };
    return {.when = time << 16 | static_cast<std::uint64_t>(traits),
            .kind = limited(claim.shared_blocks) << 16 | limited(claim.prompt_blocks)};
  }
};

/// From the tail of a chain to its head.
enum class section : std::uint8_t { output, prompt, shared };

/// Blocks that are worth the same at the same age.
struct block_group {
  reuse_model::class_id which = 0;
  int boost = 0;
  section part = section::output;

  static block_group of(const block_stamp& stamp) {
    const auto claim = use_fields::of(stamp.use).claim;
    if (stamp.depth < claim.shared_blocks)
      return {claim.shared_class, std::max(claim.boost, 0), section::shared};
    return {claim.own_class, claim.boost, stamp.depth < claim.prompt_blocks ? section::prompt : section::output};
  }

  int key() const { return which << 5 | (boost - min_boost) << 2 | static_cast<int>(part); }
};

/// How a block stands now.
struct standing {
  double recency = 0;  // Its claim if nothing had been learnt.
  double worth = 0;
  double doubt = 1;  // The factor by which its worth may be too high.
};

class reuse_policy final : public eviction_policy {
public:
  block_use on_arrival(std::span<const block_hash> chain, const pb::Hints& hints, time_point now) override {
    advance(now);
    return use_fields{time_, history_.arrive(chain, boost_of(hints), hints.idle(), time_)}.packed();
  }

  block_use on_departure(const block_use& arrival, std::span<const block_hash> chain, int /*prompt_tokens*/,
                         time_point now) override {
    advance(now);
    const auto fields = use_fields::of(arrival);
    history_.depart(fields.time, chain, time_);
    return use_fields{time_, fields.claim}.packed();
  }

  block_stamp merge(const block_stamp& held, const block_stamp& offered) const override {
    const bool is_newer = offered.use.when >= held.use.when;
    const auto& newer = is_newer ? offered : held;
    auto fields = use_fields::of(newer.use);
    if (newer.depth >= fields.claim.shared_blocks)
      return newer;
    // An urgent conversation is of no use without the head that it shares with others.
    fields.claim.boost = std::max(fields.claim.boost, use_fields::of((is_newer ? held : offered).use).claim.boost);
    return {fields.packed(), newer.depth};
  }

  std::unique_ptr<eviction_order> make_order(int total_blocks) const override;

  /// Standings change only when this does.
  std::uint64_t time() const { return time_; }

  standing standing_of(const block_group& group, std::uint64_t when) const {
    if (when == 0)
      return {};
    const auto age = time_ - use_fields::time_of(when);
    const auto& model = history_.model();
    const double weight = std::ldexp(1.0, group.boost);
    const double share = group.part == section::output ? history_.output_share() : 1;
    return {.recency = weight / static_cast<double>(age + 1),
            .worth = weight * share * model.density(group.which, age),
            .doubt = model.doubt(group.which, age)};
  }

private:
  /// Time moves on at every call, so that no two uses are equally old.
  void advance(time_point now) {
    start_ = start_.value_or(now);
    const auto passed = std::chrono::duration_cast<std::chrono::microseconds>(now - *start_).count();
    time_ = std::max<std::int64_t>(passed, static_cast<std::int64_t>(time_) + 1);
  }

  sequence_history history_;
  std::optional<time_point> start_;
  std::uint64_t time_ = 0;
};

/// A queue for each group. With age, worth rises towards the usual time of reuse and then falls, so the block that is
/// worth least is at one end of some queue.
class reuse_order final : public eviction_order {
public:
  explicit reuse_order(const reuse_policy& policy) : policy_{policy} {}

  void insert(block_id id, const block_stamp& stamp) override {
    auto& blocks = queue_of(stamp);
    reconsider_if_outside(blocks, stamp);
    blocks.insert(id, stamp);
  }

  void erase(block_id id, const block_stamp& stamp) override {
    auto& blocks = queue_of(stamp);
    blocks.erase(id, stamp);
    reconsider_if_outside(blocks, stamp);
  }

  block_id victim() override {
    if (chosen_at_ != policy_.time()) {
      chosen_ = choose();
      chosen_at_ = policy_.time();
    }
    const auto& blocks = queues_[chosen_.queue].blocks;
    return (chosen_.newest ? blocks.newest() : blocks.oldest()).id;
  }

private:
  struct group_queue {
    block_group group;
    block_queue blocks;
  };

  struct queue_end {
    std::size_t queue = 0;
    bool newest = false;
    std::uint64_t when = 0;
    section part = section::output;
    standing now;

    auto by_recency() const { return std::tuple{now.recency, when, part}; }
    auto by_worth() const { return std::tuple{now.worth, when, part}; }
  };

  block_queue& queue_of(const block_stamp& stamp) {
    const auto group = block_group::of(stamp);
    const auto [place, is_new] = places_.try_emplace(group.key(), queues_.size());
    if (is_new)
      queues_.push_back({.group = group});
    return queues_[place->second].blocks;
  }

  /// A choice holds until time passes or the use at an end of a queue changes, so mostly for many blocks.
  void reconsider_if_outside(const block_queue& blocks, const block_stamp& stamp) {
    if (blocks.empty() || stamp.use.when < blocks.oldest().when || stamp.use.when > blocks.newest_use())
      chosen_at_.reset();
  }

  /// The block that LRU would take, unless another is worth less beyond doubt.
  queue_end choose() const {
    std::optional<queue_end> stalest;
    queue_end poorest{.now = {.worth = std::numeric_limits<double>::infinity()}};
    for (std::size_t index = 0; index < queues_.size(); ++index) {
      const auto& [group, blocks] = queues_[index];
      if (blocks.empty())
        continue;
      for (const bool newest : {false, true}) {
        const auto when = newest ? blocks.newest_use() : blocks.oldest().when;
        const queue_end end{index, newest, when, group.part, policy_.standing_of(group, when)};
        if (!stalest || end.by_recency() < stalest->by_recency())
          stalest = end;
        if (end.by_worth() < poorest.by_worth())
          poorest = end;
      }
    }
    return !stalest || poorest.now.worth * stalest->now.doubt < stalest->now.worth ? poorest : *stalest;
  }

  const reuse_policy& policy_;
  std::vector<group_queue> queues_;
  absl::flat_hash_map<int, std::size_t> places_;
  queue_end chosen_;
  std::optional<std::uint64_t> chosen_at_;
};

std::unique_ptr<eviction_order> reuse_policy::make_order(int /*total_blocks*/) const {
  return std::make_unique<reuse_order>(*this);
}

}  // namespace

std::unique_ptr<eviction_policy> make_reuse_policy() {
  return std::make_unique<reuse_policy>();
}

}  // namespace dynamo
