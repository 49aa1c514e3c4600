#include "engine/kv/block_pool.hpp"

#include <iterator>
#include <utility>

namespace dynamo {

block_id block_pool::allocate() {
  DYNAMO_ASSERT(available() > 0);
  const auto id = take_unused();
  blocks_[id] = {.holders = 1};
  ++used_;
  return id;
}

block_id block_pool::take_unused() {
  if (!free_.empty()) {
    const auto id = free_.back();
    free_.pop_back();
    return id;
  }
  if (std::ssize(blocks_) < total_) {
    blocks_.emplace_back();
    return static_cast<block_id>(blocks_.size() - 1);
  }
  const auto id = oldest_;
  unlink(id);
  const auto hash = blocks_[id].hash.value();
  by_hash_.erase(hash);
  record(/*stored=*/false, hash);
  return id;
}

std::optional<block_id> block_pool::acquire(const block_hash& hash) {
  const auto found = by_hash_.find(hash);
  if (found == by_hash_.end())
    return std::nullopt;
  const auto id = found->second;
  if (blocks_[id].holders++ == 0) {
    unlink(id);
    ++used_;
  }
  return id;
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
  released.older = newest_;
  released.newer = none;
  (newest_ == none ? oldest_ : blocks_[newest_].newer) = id;
  newest_ = id;
  ++cached_;
}

void block_pool::publish(block_id id, const block_hash& hash) {
  DYNAMO_ASSERT(blocks_[id].holders > 0 && blocks_[id].hash.value_or(hash) == hash);
  if (!by_hash_.try_emplace(hash, id).second)
    return;
  blocks_[id].hash = hash;
  record(/*stored=*/true, hash);
}

std::vector<block_hash> block_pool::contents() const {
  std::vector<block_hash> hashes;
  hashes.reserve(by_hash_.size());
  for (const auto& each : blocks_)
    if (each.holders > 0 && each.hash)
      hashes.push_back(*each.hash);
  for (auto id = newest_; id != none; id = blocks_[id].older)
    hashes.push_back(blocks_[id].hash.value());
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

void block_pool::unlink(block_id id) {
  const auto& cached = blocks_[id];
  (cached.older == none ? oldest_ : blocks_[cached.older].newer) = cached.newer;
  (cached.newer == none ? newest_ : blocks_[cached.newer].older) = cached.older;
  --cached_;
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
