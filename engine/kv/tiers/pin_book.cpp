#include "engine/kv/tiers/pin_book.hpp"

#include <algorithm>
#include <iterator>
#include <vector>

namespace dynamo {
namespace {

/// Looking for expired pins visits them all, so it is not done more often than this.
constexpr std::chrono::milliseconds sweep_period{500};

}  // namespace

int pin_book::pin(const chain_part& chain, std::chrono::milliseconds ttl) {
  int count = 0;
  for (int room = host_.sizes().pin_quota - size(); count < chain.size(); ++count)
    if (!pins_.contains(chain.hashes[count]) && room-- <= 0)
      break;
  if (count == 0)
    return 0;
  const auto slots =
      host_.save(chain.slice(0, count), [this](const host_tier::slots& saved) { host_.pool().release(saved); });
  const auto expires = home_.now() + ttl;
  for (std::size_t index = 0; index < slots.size(); ++index) {
    const auto [entry, is_new] = pins_.try_emplace(chain.hashes[index], held_block{.slot = slots[index]});
    if (is_new)
      host_.pool().retain(slots[index]);
    entry->second.ttl = std::max(entry->second.ttl, ttl);
    entry->second.expires = std::max(entry->second.expires, expires);
  }
  expire_at(expires);
  return static_cast<int>(slots.size());
}

void pin_book::renew(std::span<const block_hash> chain) {
  if (pins_.empty())
    return;
  const auto now = home_.now();
  for (const auto& hash : chain)
    if (const auto found = pins_.find(hash); found != pins_.end())
      found->second.expires = now + found->second.ttl;
}

void pin_book::expire_at(time_point when) {
  if (next_expiry_ && *next_expiry_ <= when)
    return;
  next_expiry_ = when;
  home_.post_after(when - home_.now(), [this, when] {
    if (next_expiry_ == when)
      expire();
  });
}

void pin_book::expire() {
  next_expiry_.reset();
  const auto now = home_.now();
  auto earliest = time_point::max();
  std::vector<block_id> expired;
  absl::erase_if(pins_, [&](const auto& entry) {
    const auto& held = entry.second;
    if (held.expires <= now)
      expired.push_back(held.slot);
    else
      earliest = std::min(earliest, held.expires);
    return held.expires <= now;
  });
  std::ranges::sort(expired);  // The order of a hash map must not show.
  host_.pool().release(expired);
  if (!pins_.empty())
    expire_at(std::max(earliest, now + sweep_period));
}

}  // namespace dynamo
