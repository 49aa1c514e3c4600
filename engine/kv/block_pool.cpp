#include "engine/kv/block_pool.hpp"

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

namespace dynamo {

block_id block_pool::allocate() {
  DYNAMO_ASSERT(available() > 0);
  if (free_.empty() && std::ssize(blocks_) < total_) {
    free_.push_back(static_cast<block_id>(blocks_.size()));
    blocks_.emplace_back();
  } else if (free_.empty()) {
    evict();
  }
  const auto id = free_.back();
  free_.pop_back();
  blocks_[id] = {.holders = 1};
  ++used_;
  return id;
}

block_hash block_pool::evict() {
  DYNAMO_ASSERT(cached_ > 0);
  const auto hash = blocks_[order_->victim()].hash.value();
  forget(hash);
  return hash;
}

std::optional<block_id> block_pool::find(const block_hash& hash) const {
  const auto found = by_hash_.find(hash);
  return found == by_hash_.end() ? std::nullopt : std::optional{found->second};
}

std::optional<block_id> block_pool::acquire(const block_hash& hash) {
  const auto id = find(hash);
  if (id && blocks_[*id].holders++ == 0) {
    order_->erase(*id, blocks_[*id].stamp);
    --cached_;
    ++used_;
  }
  return id;
}

int block_pool::run_of(std::span<const block_hash> hashes) const {
  const auto is_stored = [this](const block_hash& hash) { return contains(hash); };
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
  DYNAMO_ASSERT(blocks_[id].holders > 0);
  ++blocks_[id].holders;
}

void block_pool::release(block_id id) {
  auto& released = blocks_[id];
  DYNAMO_ASSERT(released.holders > 0);
  if (--released.holders > 0)
    return;
  --used_;
  if (!released.hash) {
    free_.push_back(id);
    return;
  }
  order_->insert(id, released.stamp);
  ++cached_;
}

void block_pool::release(std::span<const block_id> ids) {
  std::for_each(ids.rbegin(), ids.rend(), [this](block_id id) { release(id); });
}

void block_pool::publish(block_id id, const block_hash& hash, const block_stamp& stamp) {
  auto& full = blocks_[id];
  DYNAMO_ASSERT(full.holders > 0 && full.hash.value_or(hash) == hash);
  if (!by_hash_.try_emplace(hash, id).second) {
    touch(hash, stamp);
    return;
  }
  full.hash = hash;
  full.stamp = stamp;
  full.published = ++serial_;
  record(/*stored=*/true, hash);
}

bool block_pool::touch(const block_hash& hash, const block_stamp& stamp) {
  const auto id = find(hash);
  if (!id)
    return false;
  auto& touched = blocks_[*id];
  const auto before = std::exchange(touched.stamp, policy_.merge(touched.stamp, stamp));
  if (touched.holders == 0) {
    order_->erase(*id, before);
    order_->insert(*id, touched.stamp);
  }
  return true;
}

void block_pool::forget(const block_hash& hash) {
  const auto entry = by_hash_.extract(hash);
  if (!entry)
    return;
  const auto id = entry.mapped();
  record(/*stored=*/false, entry.key());
  blocks_[id].hash.reset();
  if (blocks_[id].holders > 0)
    return;
  order_->erase(id, blocks_[id].stamp);
  --cached_;
  free_.push_back(id);
}

bool block_pool::unchanged_since(block_id id, std::uint64_t serial) const {
  return id >= 0 && id < std::ssize(blocks_) && blocks_[id].hash && blocks_[id].published <= serial;
}

std::vector<block_hash> block_pool::contents() const {
  std::vector<const block*> stored;
  stored.reserve(by_hash_.size());
  for (const auto& each : blocks_)
    if (each.hash)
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
