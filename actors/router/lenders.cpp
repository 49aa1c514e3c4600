#include "actors/router/lenders.hpp"

#include <algorithm>

namespace dynamo {
namespace {

bool are_akin(const pb::Replica& a, const pb::Replica& b) {
  return a.model() == b.model() && check_same_format(a.kv_format(), b.kv_format()).ok();
}

/// About what a pull saves, which is a little less for each tier down.
std::uint64_t merit_of(const holding& held) {
  return std::uint64_t{64} * held.blocks() - held.host - std::uint64_t{4} * held.disk;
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
  const worker_slot* best = nullptr;
  std::uint64_t most = 1;
  for (const auto& slot : kin->slots) {
    const auto merit = merit_of(holdings[slot]);
    if (merit < most || (merit == most && best != nullptr && last_loans_[slot] >= last_loans_[*best]))
      continue;
    if (std::find(job.avoid().begin(), job.avoid().end(), ids_[slot]) == job.avoid().end()) {
      best = &slot;
      most = merit;
    }
  }
  return best == nullptr ? lender{} : lender{ids_[*best], holdings[*best]};
}

}  // namespace dynamo
