#include "engine/kv/tiers/host_tier.hpp"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

namespace dynamo {

block_id host_tier::allocate() {
  // Where it is no cache, what has only passed through must not spread into the pages that are set aside for pins.
  if (!sizes_.caches && pool_.cached() > 0 && pool_.cached() >= sizes_.slots - sizes_.pin_quota)
    pool_.evict();
  return pool_.allocate();
}

int host_tier::sole_holds() const {
  const auto is_sole = [this](const auto& entry) { return device_.holders(entry.second.here) == 1; };
  return static_cast<int>(std::count_if(arriving_.begin(), arriving_.end(), is_sole));
}

host_tier::slots host_tier::save(chain_part part, std::function<void(slots)> done) {
  // What is here is held first, so that making room for one block does not evict another of the same chain.
  std::vector<std::optional<block_id>> found;
  for (const auto& hash : std::span{part.hashes}.first(std::min(part.size(), pool_.total())))
    found.push_back(pool_.acquire(hash));

  slots held;
  block_medium::batch batch;
  for (std::size_t index = 0; index < found.size(); ++index) {
    const auto& hash = part.hashes[index];
    if (const auto slot = std::exchange(found[index], std::nullopt)) {
      held.push_back(*slot);
    } else if (const auto coming = arriving_.find(hash); coming != arriving_.end()) {
      pool_.retain(held.emplace_back(coming->second.there));
    } else if (const auto source = pool_.available() > 0 ? device_.acquire(hash) : std::nullopt) {
      batch.push_back({.hash = hash, .here = *source, .there = held.emplace_back(allocate())});
      arriving_[hash] = batch.back();
    } else {
      break;
    }
  }
  for (const auto& unused : found)
    if (unused)
      pool_.release(*unused);

  // Even an empty batch is sent, since it ends after those that fill the slots which it shares.
  medium_.write(
      batch, home_.bring([this, part = std::move(part), held, batch, done = std::move(done)](
                             const transfer_result& result) { done(finish_save(part, held, batch, result.blocks)); }));
  return held;
}

host_tier::slots host_tier::finish_save(const chain_part& part, slots held, const block_medium::batch& copied,
                                        int good) {
  written_ += good;
  int next = 0;
  std::size_t ready = 0;
  for (std::size_t index = 0; index < held.size(); ++index) {
    const auto& hash = part.hashes[index];
    const auto stamp = part.stamp(static_cast<int>(index));
    if (next < std::ssize(copied) && copied[next].there == held[index]) {
      device_.release(copied[next].here);
      arriving_.erase(hash);
      if (next++ < good)
        pool_.publish(held[index], hash, stamp);
    } else {
      pool_.touch(hash, stamp);
    }
    ready += ready == index && pool_.find(hash) == held[index] ? 1 : 0;
  }
  pool_.release(std::span{held}.subspan(ready));
  held.resize(ready);
  return held;
}

void host_tier::load(block_medium& store, chain_part part, std::function<void(slots, absl::Status)> done) {
  slots held;
  block_medium::batch batch;
  for (const auto& hash : std::span{part.hashes}.first(std::min(part.size(), pool_.available())))
    batch.push_back({.hash = hash, .here = held.emplace_back(allocate())});
  auto landed = home_.bring([this, part = std::move(part), held,
                             done = std::move(done)](const transfer_result& result) {
    for (int index = 0; index < result.blocks; ++index)
      if (!arriving_.contains(part.hashes[index]))  // That slot may be pinned already, so it is the one to be found.
        pool_.publish(held[index], part.hashes[index], part.stamp(index));
    pool_.release(std::span{held}.subspan(result.blocks));
    done({held.begin(), held.begin() + result.blocks}, result.status);
  });
  if (batch.empty())
    landed({});
  else
    store.read(std::move(batch), std::move(landed));
}

}  // namespace dynamo
