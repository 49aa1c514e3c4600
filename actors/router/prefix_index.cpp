#include "actors/router/prefix_index.hpp"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <set>

namespace dynamo {

struct prefix_index::state {
  absl::flat_hash_map<block_hash, std::set<slot>> holders;
};

prefix_index::prefix_index() : state_{std::make_unique<state>()} {}
prefix_index::prefix_index(prefix_index&&) noexcept = default;
prefix_index& prefix_index::operator=(prefix_index&&) noexcept = default;
prefix_index::~prefix_index() = default;

void prefix_index::store(slot worker, std::span<const block_hash> blocks) {
  for (const auto& block : blocks)
    state_->holders[block].insert(worker);
}

void prefix_index::remove(slot worker, std::span<const block_hash> blocks) {
  for (const auto& block : blocks)
    if (const auto found = state_->holders.find(block);
        found != state_->holders.end() && found->second.erase(worker) > 0 && found->second.empty())
      state_->holders.erase(found);
}

void prefix_index::clear(slot worker) {
  for (auto& entry : state_->holders)
    entry.second.erase(worker);
  absl::erase_if(state_->holders, [](const auto& entry) { return entry.second.empty(); });
}

void prefix_index::match(std::span<const block_hash> chain, std::span<std::uint32_t> overlaps) const {
  std::ranges::fill(overlaps, 0);
  for (std::uint32_t depth = 0; depth < chain.size(); ++depth) {
    const auto found = state_->holders.find(chain[depth]);
    if (found == state_->holders.end())
      return;
    for (const auto worker : found->second)
      overlaps[worker] += overlaps[worker] == depth ? 1 : 0;
  }
}

std::size_t prefix_index::size() const {
  return state_->holders.size();
}

std::size_t prefix_index::memory_bytes() const {
  return state_->holders.capacity() * sizeof(decltype(state_->holders)::value_type);
}

}  // namespace dynamo
