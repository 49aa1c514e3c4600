#include "actors/router/worker_table.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "actors/worker_status.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_promises = 64;
constexpr std::chrono::milliseconds comparison_period{250};

/// An urgent prompt still waits for the step that is under way.
constexpr double tokens_under_way = 256;

/// Where no NVLink domain spans hosts, each host is one.
std::uint32_t link_domain_of(const pb::Replica& worker) {
  auto name = label_of(worker, "nvlink");
  if (name.empty())
    name = label_of(worker, "host");
  return name.empty() ? 0 : static_cast<std::uint32_t>(root_hash(name, {}).low) | 1U;
}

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
    for (const auto& [id, booked] : accounts_[slot].booked)
      count(slot, booked, -1);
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
    view.slot = entry->second;
    view.pulls = replica.peer_pull();
    view.link_domain = link_domain_of(replica);
    view.draining = replica.state() == pb::Replica::DRAINING;
    view.max_batch = static_cast<int>(replica.max_batch());
    view.total_blocks = static_cast<int>(replica.load().total_blocks());
    accounts_[entry->second].preempts = replica.role() == pb::DECODE;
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
  const double filled = static_cast<double>(events.stored_on_device) / std::max(view.total_blocks, 1);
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
  view.filled =
      1 - static_cast<float>(view.free_blocks) / static_cast<float>(std::max({view.total_blocks, view.free_blocks, 1}));
  // A short stream that is near its end counts in both, so they are not added.
  const double leaving = std::max(view.load.leaving, known.brevity);
  view.staying = std::max(1 - leaving / std::max(view.load.work.streams, 1.0), 0.0);
}

void worker_table::count(worker_slot slot, const share& what, int sign) {
  auto& known = accounts_[slot];
  const auto& worth = what.standing.worth;
  auto& sum = known.levels[worth];
  sum.blocks += sign * (static_cast<int>(what.chain->size()) + 1);
  sum.prompt_tokens += sign * what.load.work.prompt_tokens;
  sum.sequences += sign;
  if (sum.sequences == 0)
    known.levels.erase(worth);
  known.brevity = known.levels.empty() ? 0 : known.brevity + sign * what.brevity;
  auto& everywhere = levels_[worth];
  everywhere += sign;
  if (everywhere == 0)
    levels_.erase(worth);
}

void worker_table::yield_to(const precedence& job, worker_view& view) const {
  const auto& known = accounts_[view.slot];
  const auto makes_way = [&](const auto& entry) {
    return entry.second.standing.worth < job.worth && entry.second.standing.number < job.passes;
  };
  if (known.preempts && job.passes != 0 && std::ranges::none_of(known.booked, makes_way)) {
    view.max_batch = 0;
    return;
  }
  level lesser;
  for (auto each = known.levels.begin(); each != known.levels.end() && each->first < job.worth; ++each) {
    lesser.sequences += each->second.sequences;
    lesser.blocks += each->second.blocks;
    lesser.prompt_tokens += each->second.prompt_tokens;
  }
  if (lesser.sequences == 0)
    return;
  if (known.preempts) {
    // Streams grow after they are booked, so their share of the blocks may be the better guess.
    const auto in_proportion = std::int64_t{view.load.blocks} * lesser.sequences / std::max(view.load.sequences, 1);
    const auto blocks = std::min<std::int64_t>(std::max<std::int64_t>(lesser.blocks, in_proportion), view.total_blocks);
    view.total_blocks =
        static_cast<int>(std::min<std::int64_t>(view.total_blocks + blocks, std::numeric_limits<int>::max()));
    view.max_batch += std::min(lesser.sequences, view.max_batch);
  }
  auto& work = view.load.work;
  if (const double passed = std::min(lesser.prompt_tokens, work.prompt_tokens) - tokens_under_way; passed > 0) {
    work.prompt_context *= 1 - passed / work.prompt_tokens;
    work.prompt_tokens -= passed;
  }
}

std::span<const worker_view> worker_table::views_for(const precedence& job, std::vector<worker_view>& scratch) const {
  if (job.worth.awaited && job.passes == 0 && !outranks_some(job.worth))
    return views_;
  scratch = views_;
  for (auto& view : scratch) {
    if (!job.worth.awaited)
      view.max_batch = view.total_blocks = std::numeric_limits<int>::max();
    else if (view.id != 0)
      yield_to(job, view);
  }
  return scratch;
}

void worker_table::book(replica_id worker, sequence_id id, share what) {
  const auto slot = slot_of(worker);
  release(worker, id);
  count(slot, what, +1);
  if (!what.chain->empty()) {
    if (promises_.size() == max_promises)
      promises_.erase(promises_.begin());
    promises_.push_back({slot, id, what.chain->front(), what.chain});
  }
  accounts_[slot].unseen[id] = what.load;
  accounts_[slot].booked[id] = std::move(what);
  views_[slot].last_booking = ++bookings_;
  sum_load(slot);
}

void worker_table::note_prefilled(replica_id worker, sequence_id id) {
  const auto found = slots_.find(worker);
  if (found == slots_.end())
    return;
  auto& known = accounts_[found->second];
  const auto booked = known.booked.find(id);
  if (booked == known.booked.end())
    return;
  std::erase_if(promises_, [&](const promise& each) { return each.id == id && each.slot == found->second; });
  auto& what = booked->second;
  known.levels.at(what.standing.worth).prompt_tokens -= std::exchange(what.load.work.prompt_tokens, 0);
}

void worker_table::release(replica_id worker, sequence_id id) {
  note_prefilled(worker, id);
  const auto found = slots_.find(worker);
  if (found == slots_.end())
    return;
  auto& known = accounts_[found->second];
  if (const auto entry = known.booked.extract(id)) {
    count(found->second, entry.mapped(), -1);
    known.unseen.erase(id);
    sum_load(found->second);
  }
}

void worker_table::match(const block_chain& chain, std::vector<holding>& holdings) const {
  holdings.resize(views_.size());
  index_.match(chain, holdings);
}

void worker_table::add_promised(const block_chain& chain, std::span<holding> holdings) const {
  for (const auto& each : promises_) {
    if (chain.empty() || each.first != chain.front())
      continue;
    auto& held = holdings[each.slot];
    const auto device = std::max(held.device, common_blocks(chain, *each.chain));
    const auto rest = std::max(held.blocks(), device) - device;
    const auto disk = std::min(held.disk, rest);
    held = {device, rest - disk, disk};
  }
}

std::uint32_t worker_table::shared_with_running(const worker_view& worker, const block_chain& chain,
                                                std::uint32_t at_most) const {
  const auto& booked = accounts_[worker.slot].booked;
  std::uint32_t shared = 0;
  for (auto each = booked.begin(); each != booked.end() && shared < at_most; ++each)
    shared = std::max(shared, common_blocks(chain, *each->second.chain));
  return std::min(shared, at_most);
}

}  // namespace dynamo
