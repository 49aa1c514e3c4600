#include "engine/kv/tiers/tiered_cache.hpp"

namespace dynamo {
namespace {

chain_part leading_blocks(const block_table& table, int count) {
  const auto hashes = table.hashes().first(count);
  return {.hashes = {hashes.begin(), hashes.end()}, .use = table.use()};
}

std::unique_ptr<store_tier> make_store(const home_thread& home, std::string_view key, disk_store& store,
                                       host_tier& host, const eviction_policy& policy) {
  auto tier = store.medium ? std::make_unique<store_tier>(home, key, store, host, policy) : nullptr;
  store.found = block_chain{};
  return tier;
}

}  // namespace

tiered_cache::tiered_cache(home_thread home, tier_set tiers, const surroundings& worker)
    : home_{std::move(home)},
      tiers_{std::move(tiers)},
      device_{worker.device},
      block_size_{worker.block_size},
      host_{home_, tiers_.sizes, *tiers_.host, worker.device, worker.policy},
      disk_{make_store(home_, "disk_cache", tiers_.disk, host_, worker.policy)},
      object_{make_store(home_, "object_cache", tiers_.object, host_, worker.policy)},
      pins_{home_, host_},
      restorer_{home_, {worker.device, host_, disk_.get(), object_.get(), worker.peers}, worker.steps, block_size_} {}

int tiered_cache::on_arrival(std::span<const block_hash> chain, const peer_hint& hint) {
  pins_.renew(chain);
  return restorer_.expected_blocks(chain, hint);
}

bool tiered_cache::restore(block_table& table, const peer_hint& hint, std::function<void(pb::Restored)> done) {
  return restorer_.start(table, hint, std::move(done));
}

void tiered_cache::keep(const block_table& table) {
  const int blocks = table.computed_blocks();
  pins_.renew(table.hashes().first(blocks));
  if (blocks == 0 || (!host_.sizes().caches && !disk_ && !object_))
    return;
  auto chain = leading_blocks(table, blocks);
  if (host_.sizes().caches)
    host_.save(chain, [this](const host_tier::slots& slots) { host_.pool().release(slots); });
  if (disk_)
    disk_->keep(chain);
  if (object_)
    object_->keep(std::move(chain));
}

pb::Pin tiered_cache::pin(const block_table& table, int blocks, std::chrono::milliseconds ttl) {
  const int pinned = pins_.pin(leading_blocks(table, blocks), ttl);
  pb::Pin granted;
  granted.set_tokens(pinned * block_size_);
  granted.set_ttl_ms(ttl.count());
  granted.set_over_quota(pinned < blocks);
  return granted;
}

bool tiered_cache::raise_from_disk(block_chain hashes, std::function<void()> done) {
  auto* index = disk_ && disk_->is_readable() ? disk_->index() : nullptr;
  const auto first = index != nullptr && !hashes.empty() ? index->find(hashes.front()) : std::nullopt;
  if (!first)
    return false;
  hashes.resize(index->run_of(hashes));
  const auto stamp = index->stamp_of(*first);
  disk_->load({std::move(hashes), stamp.depth, stamp.use},
              [this, done = std::move(done)](const host_tier::slots& slots) {
                host_.pool().release(slots);
                done();
              });
  return true;
}

std::vector<std::pair<pb::Tier, block_pool*>> tiered_cache::pools() {
  std::vector<std::pair<pb::Tier, block_pool*>> all{{pb::DEVICE, &device_}, {pb::HOST, &host_.pool()}};
  if (disk_)
    all.emplace_back(pb::DISK, disk_->index());
  return all;
}

double tiered_cache::seconds_per_token(pb::Tier tier) const {
  return restorer_.account_of(tier).meter.seconds_per_unit(home_.now());
}

void tiered_cache::describe(pb::Load& load) const {
  const auto add = [&](pb::Tier tier, const block_pool* pool, std::uint64_t written, std::uint64_t failures) {
    const auto& account = restorer_.account_of(tier);
    auto& row = *load.add_tiers();
    row.set_tier(tier);
    row.set_total_blocks(pool != nullptr ? pool->total() : 0);
    row.set_stored_blocks(pool != nullptr ? pool->stored() : 0);
    row.set_written_blocks(written);
    row.set_sought_blocks(account.sought_blocks);
    row.set_restored_blocks(account.restored_blocks);
    row.set_failures(failures + account.failures);
    row.set_restore_seconds(account.seconds);
  };
  if (host_.sizes().caches || host_.written_blocks() > 0 || disk_ || object_)
    add(pb::HOST, &host_.pool(), host_.written_blocks(), 0);
  for (const auto& [tier, store] : {std::pair{pb::DISK, disk_.get()}, {pb::OBJECT, object_.get()}})
    if (store != nullptr)
      add(tier, store->index(), store->written_blocks(), store->failures());
  if (restorer_.account_of(pb::PEER).sought_blocks > 0)
    add(pb::PEER, nullptr, 0, 0);
  load.set_pinned_blocks(pins_.size());
  load.set_pin_quota_blocks(host_.sizes().pin_quota);
}

}  // namespace dynamo
