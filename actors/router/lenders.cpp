#include "actors/router/lenders.hpp"

#include <algorithm>
#include <limits>
#include <tuple>

namespace dynamo {
namespace {

bool are_akin(const pb::Replica& a, const pb::Replica& b) {
  return a.model() == b.model() && check_same_format(a.kv_format(), b.kv_format()).ok();
}

}  // namespace

void lenders::on_topology(const route_map& map, const worker_table& workers) {
  families_.clear();
  ids_.resize(workers.views().size());
  last_loans_.resize(ids_.size());
  for (const auto& group : map.groups()) {
    if (!is_worker(group.sample->role()) || group.usable.empty())
      continue;
    auto found =
        std::ranges::find_if(families_, [&](const family& each) { return are_akin(*each.sample, *group.sample); });
    if (found == families_.end())
      found = families_.insert(found, {.sample = group.sample});
    for (const auto* worker : group.usable) {
      ids_[found->slots.emplace_back(workers.slot_of(worker->id()))] = worker->id();
      found->pulls |= worker->peer_pull();
    }
  }
}

lender lenders::find(const pb::Replica& borrower, const pb::Job& job, std::span<const holding> holdings) const {
  const auto kin =
      std::ranges::find_if(families_, [&](const family& each) { return are_akin(*each.sample, borrower); });
  if (kin == families_.end() || !kin->pulls)
    return {};
  const auto is_avoided = [&](worker_slot slot) {
    return std::find(job.avoid().begin(), job.avoid().end(), ids_[slot]) != job.avoid().end();
  };
  std::uint32_t longest = 0;
  auto shortest = std::numeric_limits<std::uint32_t>::max();
  for (const auto slot : kin->slots) {
    const auto blocks = holdings[slot].blocks();
    shortest = std::min(shortest, blocks);
    if (blocks > longest && !is_avoided(slot))
      longest = blocks;
  }
  if (longest < shortest + lender::least_blocks)
    return {};

  const auto distance = [&](worker_slot slot) {
    const auto& held = holdings[slot];
    return std::tuple{held.disk, held.host, longest - held.blocks(), last_loans_[slot]};
  };
  const worker_slot* best = nullptr;
  for (const auto& slot : kin->slots)
    if (holdings[slot].blocks() + lender::least_blocks > longest &&
        (best == nullptr || distance(slot) < distance(*best)) && !is_avoided(slot))
      best = &slot;
  return {ids_[*best], holdings[*best]};
}

}  // namespace dynamo
