#include "engine/kv/eviction/policies.hpp"

#include "engine/kv/eviction/block_queue.hpp"
#include "engine/kv/eviction/reuse_policy.hpp"

namespace dynamo {
namespace {

class lru_order final : public eviction_order {
public:
  void insert(block_id id, const block_stamp& stamp) override { blocks_.insert(id, stamp); }
  void erase(block_id id, const block_stamp& stamp) override { blocks_.erase(id, stamp); }
  block_id victim() override { return blocks_.oldest().id; }

private:
  block_queue blocks_;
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

std::unique_ptr<eviction_policy> make_eviction_policy(pb::Eviction kind, int /*block_size*/) {
  return kind == pb::LRU ? std::make_unique<lru_policy>() : make_reuse_policy();
}

}  // namespace dynamo
