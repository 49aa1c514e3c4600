#include "engine/kv/eviction/policies.hpp"

#include <set>
#include <tuple>

namespace dynamo {
namespace {

class lru_order final : public eviction_order {
public:
  void insert(block_id id, const block_stamp& stamp) override { blocks_.emplace(stamp.use.when, -stamp.depth, id); }
  void erase(block_id id, const block_stamp& stamp) override { blocks_.erase({stamp.use.when, -stamp.depth, id}); }
  block_id victim() override { return std::get<2>(*blocks_.begin()); }

private:
  std::set<std::tuple<std::uint64_t, std::int32_t, block_id>> blocks_;
};

class lru_policy final : public eviction_policy {
public:
  block_use on_arrival(std::span<const block_hash> /*chain*/, const pb::Hints& /*hints*/, time_point /*now*/) override {
    return {.when = ++clock_};
  }

  block_use on_departure(const block_use& /*arrival*/, std::span<const block_hash> /*chain*/, int /*prompt_tokens*/,
                         time_point /*now*/) override {
    return {.when = ++clock_};
  }

  block_stamp merge(const block_stamp& held, const block_stamp& offered) const override {
    return offered.use.when >= held.use.when ? offered : held;
  }

  std::unique_ptr<eviction_order> make_order(int /*total_blocks*/) const override {
    return std::make_unique<lru_order>();
  }

private:
  std::uint64_t clock_ = 0;
};

}  // namespace

std::unique_ptr<eviction_policy> make_eviction_policy(pb::Eviction /*kind*/, int /*block_size*/) {
  return std::make_unique<lru_policy>();
}

}  // namespace dynamo
