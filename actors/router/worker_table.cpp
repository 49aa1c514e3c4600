#include "actors/router/worker_table.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "actors/worker_status.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_promises = 64;
constexpr std::chrono::milliseconds comparison_period{250};

}  // namespace

void worker_table::on_topology(const topology& members) {
  std::vector<worker_slot> vacant;
  for (auto slot = static_cast<worker_slot>(views_.size()); slot-- > 0;) {
    if (members.has(views_[slot].id))
      continue;
    vacant.push_back(slot);
    if (slots_.erase(views_[slot].id) == 0)
      continue;
    index_.clear(slot);
    std::erase_if(promises_, [slot](const promise& each) { return each.slot == slot; });
    views_[slot] = {};
    accounts_[slot] = {};
    speeds_[slot] = {};
  }
  for (const auto& replica : members.proto().replicas()) {
    if (!is_worker(replica.role()))
      continue;
    const auto [entry, is_new] = slots_.try_emplace(replica.id(), views_.size());
    if (is_new && vacant.empty()) {
      views_.emplace_back();
      accounts_.emplace_back();
      speeds_.emplace_back();
    } else if (is_new) {
      entry->second = vacant.back();
      vacant.pop_back();
    }
    auto& view = views_[entry->second];
    view.id = replica.id();
    view.draining = replica.state() == pb::Replica::DRAINING;
    view.max_batch = static_cast<int>(replica.max_batch());
    view.total_blocks = static_cast<int>(replica.load().total_blocks());
    speeds_[entry->second].node = replica.node();
    speeds_[entry->second].model = replica.model();
  }
  next_comparison_ = {};
}

block_feed::outcome worker_table::on_status(replica_id worker, const pb::WorkerStatus& status, time_point now) {
  const auto found = slots_.find(worker);
  if (found == slots_.end())
    return {};
  const auto slot = found->second;
  auto& view = views_[slot];
  auto& known = accounts_[slot];
  known.reported = status.backlog();
  for (const auto id : status.arrived())
    known.unseen.erase(id);
  sum_load(slot);

  const auto events = known.feed.apply(status.blocks(), index_, slot, now);
  const double filled = static_cast<double>(events.stored) / std::max(view.total_blocks, 1);
  known.turnover += filled;
  new_turnover_ += filled;
  rate_eviction(slot);

  view.heard = true;
  const auto& costs = status.costs();
  if (costs.has_steps() != speeds_[slot].costs.has_steps() || costs.has_prompts() != speeds_[slot].costs.has_prompts())
    next_comparison_ = {};
  speeds_[slot].costs = costs;
  speeds_[slot].heard = now;
  if (now >= next_comparison_)
    compare_workers(now);
  return events;
}

void worker_table::compare_workers(time_point now) {
  next_comparison_ = now + comparison_period;
  const auto workers = static_cast<double>(slots_.size());
  // Turnover fades as the caches fill again, not with time: an idle cache stays as warm as it was.
  const double kept = std::exp(-std::exchange(new_turnover_, 0) / workers);
  mean_turnover_ = 0;
  const auto costs = calibrate(speeds_, now);
  for (auto& known : accounts_) {
    known.turnover *= kept;
    mean_turnover_ += known.turnover / workers;
  }
  for (worker_slot slot = 0; slot < views_.size(); ++slot) {
    views_[slot].costs = costs[slot];
    rate_eviction(slot);
  }
}

void worker_table::rate_eviction(worker_slot slot) {
  const double own = accounts_[slot].turnover;
  views_[slot].eviction_risk = own > 0 ? own / (own + mean_turnover_) : 0;
}

void worker_table::sum_load(worker_slot slot) {
  const auto& known = accounts_[slot];
  auto& view = views_[slot];
  view.load = from_proto(known.reported);
  for (const auto& entry : known.unseen)
    view.load += entry.second;
  const int promised = view.load.blocks - static_cast<int>(known.reported.blocks());
  view.free_blocks = std::max(static_cast<int>(known.reported.free_blocks()) - promised, 0);
}

void worker_table::book(replica_id worker, sequence_id id, share what) {
  const auto slot = slot_of(worker);
  if (!what.chain->empty()) {
    if (promises_.size() == max_promises)
      promises_.erase(promises_.begin());
    promises_.push_back({slot, id, what.chain->front(), what.chain});
  }
  accounts_[slot].unseen[id] = what.load;
  accounts_[slot].booked[id] = std::move(what.chain);
  views_[slot].last_booking = ++bookings_;
  sum_load(slot);
}

void worker_table::note_prefilled(replica_id worker, sequence_id id) {
  std::erase_if(promises_, [&](const promise& each) { return each.id == id && views_[each.slot].id == worker; });
}

void worker_table::release(replica_id worker, sequence_id id) {
  const auto found = slots_.find(worker);
  if (found == slots_.end() || accounts_[found->second].booked.erase(id) == 0)
    return;
  note_prefilled(worker, id);
  if (accounts_[found->second].unseen.erase(id) > 0)
    sum_load(found->second);
}

void worker_table::match(const block_chain& chain, std::vector<std::uint32_t>& overlaps) const {
  overlaps.resize(views_.size());
  index_.match(chain, overlaps);
  for (const auto& each : promises_)
    if (!chain.empty() && each.first == chain.front())
      overlaps[each.slot] = std::max(overlaps[each.slot], common_blocks(chain, *each.chain));
}

std::uint32_t worker_table::shared_with_running(const worker_view& worker, const block_chain& chain,
                                                std::uint32_t at_most) const {
  const auto& booked = accounts_[&worker - views_.data()].booked;
  std::uint32_t shared = 0;
  for (auto each = booked.begin(); each != booked.end() && shared < at_most; ++each)
    shared = std::max(shared, common_blocks(chain, *each->second));
  return std::min(shared, at_most);
}

}  // namespace dynamo
