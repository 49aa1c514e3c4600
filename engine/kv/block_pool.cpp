#include "engine/kv/block_pool.hpp"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

namespace dynamo {

block_pool::block_pool(int total_blocks, const eviction_policy& policy, int groups)
    : total_{total_blocks}, group_size_{total_blocks / groups}, policy_{policy} {
  DYNAMO_ASSERT(total_blocks % groups == 0);
  for (int group = 0; group < groups; ++group)
    groups_.push_back({.first = group * group_size_, .order = policy.make_order(group_size_)});
}

int block_pool::stored() const {
  std::size_t count = 0;
  for (const auto& group : groups_)
    count += group.by_hash.size();
  return static_cast<int>(count);
}

block_id block_pool::allocate(int group) {
  DYNAMO_ASSERT(available(group) > 0);
  auto& own = groups_[group];
  if (own.free.empty() && std::ssize(own.blocks) < group_size_) {
    own.free.push_back(static_cast<block_id>(own.blocks.size()));
    own.blocks.emplace_back();
  } else if (own.free.empty()) {
    evict(group);
  }
  const auto index = own.free.back();
  own.free.pop_back();
  own.blocks[index] = {.holders = 1};
  ++own.used;
  ++used_;
  return own.first + index;
}

block_hash block_pool::evict(int group) {
  DYNAMO_ASSERT(cached_ > 0);
  auto& own = groups_[group];
  const auto hash = own.blocks[own.order->victim()].hash.value();
  forget(hash, own);
  return hash;
}

std::optional<block_id> block_pool::find(const block_hash& hash, int group) const {
  for (const auto& each : group == any_group ? std::span{groups_} : std::span{groups_}.subspan(group, 1))
    if (const auto found = each.by_hash.find(hash); found != each.by_hash.end())
      return each.first + found->second;
  return std::nullopt;
}

std::optional<block_id> block_pool::acquire(const block_hash& hash, int group) {
  const auto id = find(hash, group);
  if (!id)
    return id;
  auto& own = groups_[group_of(*id)];
  if (auto& found = own.blocks[*id - own.first]; found.holders++ == 0) {
    own.order->erase(*id - own.first, found.stamp);
    --cached_;
    ++own.used;
    ++used_;
  }
  return id;
}

int block_pool::run_of(std::span<const block_hash> hashes, int group) const {
  const auto is_stored = [&](const block_hash& hash) { return find(hash, group).has_value(); };
  return static_cast<int>(std::ranges::find_if_not(hashes, is_stored) - hashes.begin());
}

std::vector<block_id> block_pool::acquire_run(std::span<const block_hash> hashes) {
  std::vector<block_id> ids;
  for (const auto& hash : hashes) {
    const auto id = acquire(hash);
    if (!id)
      break;
    ids.push_back(*id);
  }
  return ids;
}

void block_pool::retain(block_id id) {
  DYNAMO_ASSERT(holders(id) > 0);
  auto& own = groups_[group_of(id)];
  ++own.blocks[id - own.first].holders;
}

void block_pool::release(block_id id) {
  auto& own = groups_[group_of(id)];
  auto& released = own.blocks[id - own.first];
  DYNAMO_ASSERT(released.holders > 0);
  if (--released.holders > 0)
    return;
  --own.used;
  --used_;
  if (!released.hash) {
    own.free.push_back(id - own.first);
    return;
  }
  own.order->insert(id - own.first, released.stamp);
  ++cached_;
}

void block_pool::release(std::span<const block_id> ids) {
  std::for_each(ids.rbegin(), ids.rend(), [this](block_id id) { release(id); });
}

void block_pool::publish(block_id id, const block_hash& hash, const block_stamp& stamp) {
  auto& own = groups_[group_of(id)];
  auto& full = own.blocks[id - own.first];
  DYNAMO_ASSERT(full.holders > 0 && full.hash.value_or(hash) == hash);
  const bool is_elsewhere = groups() > 1 && contains(hash);
  if (!own.by_hash.try_emplace(hash, id - own.first).second) {
    touch(hash, stamp);
    return;
  }
  full.hash = hash;
  full.stamp = stamp;
  full.published = ++serial_;
  if (!is_elsewhere)
    record(/*stored=*/true, hash);
}

bool block_pool::touch(const block_hash& hash, const block_stamp& stamp) {
  bool is_here = false;
  for (auto& group : groups_) {
    const auto found = group.by_hash.find(hash);
    if (found == group.by_hash.end())
      continue;
    is_here = true;
    auto& touched = group.blocks[found->second];
    const auto before = std::exchange(touched.stamp, policy_.merge(touched.stamp, stamp));
    if (touched.holders == 0) {
      group.order->erase(found->second, before);
      group.order->insert(found->second, touched.stamp);
    }
  }
  return is_here;
}

void block_pool::forget(const block_hash& hash) {
  const auto copy = hash;  // The argument may be a block's own.
  for (auto& group : groups_)
    forget(copy, group);
}

void block_pool::forget(const block_hash& hash, block_group& group) {
  const auto entry = group.by_hash.extract(hash);
  if (!entry)
    return;
  if (groups() == 1 || !contains(hash))
    record(/*stored=*/false, hash);
  auto& gone = group.blocks[entry.mapped()];
  gone.hash.reset();
  if (gone.holders > 0)
    return;
  group.order->erase(entry.mapped(), gone.stamp);
  --cached_;
  group.free.push_back(entry.mapped());
}

bool block_pool::unchanged_since(block_id id, std::uint64_t serial) const {
  return id >= 0 && id < total_ && id % group_size_ < std::ssize(groups_[group_of(id)].blocks) && at(id).hash &&
         at(id).published <= serial;
}

std::vector<block_hash> block_pool::contents() const {
  std::vector<const block*> stored;
  for (const auto& group : groups_)
    for (block_id id = group.first; const auto& each : group.blocks)
      if (const auto own = id++; each.hash && (groups() == 1 || find(*each.hash) == own))
        stored.push_back(&each);
  std::ranges::sort(stored, {}, [](const block* each) {
    return std::tuple{~each->stamp.use.when, each->stamp.depth, each->published};
  });
  std::vector<block_hash> hashes;
  hashes.reserve(stored.size());
  for (const auto* each : stored)
    hashes.push_back(each->hash.value());
  return hashes;
}

std::vector<block_run> block_pool::take_changes() {
  return std::exchange(changes_, {});
}

void block_pool::record(bool stored, const block_hash& hash) {
  if (changes_.empty() || changes_.back().stored != stored)
    changes_.push_back({.stored = stored});
  changes_.back().hashes.push_back(hash);
}

absl::Status check_fits_pool(std::int64_t prompt_tokens, std::int64_t pool_tokens) {
  if (prompt_tokens <= pool_tokens)
    return absl::OkStatus();
  return make_error(
      absl::StatusCode::kOutOfRange,
      "the prompt has {} tokens, but a worker's KV pool holds only {}; shorten it or raise the smallest kv_cache",
      prompt_tokens, pool_tokens);
}

}  // namespace dynamo
