#include "actors/router/job_queue.hpp"

#include <algorithm>
#include <limits>
#include <queue>
#include <utility>
#include <vector>

namespace dynamo {
namespace {

constexpr urgency utmost{true, std::numeric_limits<std::uint32_t>::max(), std::numeric_limits<double>::infinity()};

}  // namespace

struct job_queue::turn {
  lane_map::iterator home;
  rank job;
  rank among_lanes;
};

bool job_queue::push(pb::Job job, time_point now) {
  const auto& sequence = job.sequence();
  const auto id = sequence.id();
  if (places_.contains(id))
    return false;
  const auto home =
      lanes_.try_emplace({sequence.model(), sequence.pinned_prefill_worker(), sequence.pinned_decode_worker()}).first;
  const auto& hints = sequence.hints();
  const auto tenant = hints.tenant();
  auto& turns = tenants_[tenant];
  const rank place{job.resumed(), urgency::of(hints), ++arrivals_, std::max(turns.next_start, virtual_time_)};
  const double cost = hints.share() > 0 ? 1 / hints.share() : 0;
  turns = {turns.waiting + 1, place.start + cost};
  starts_.insert(place.start);
  const auto& added = home->second.jobs[place] = {std::move(job), now, size(), place.number, tenant, cost};
  home->second.by_age[place.number] = place;
  if (!added.job.admitted())
    refusable_[place] = &added;
  places_[id] = {home, place};
  return true;
}

bool job_queue::erase(sequence_id id) {
  const auto found = places_.extract(id);
  if (!found)
    return false;
  const auto& [home, place] = found.mapped();
  refusable_.erase(place);
  starts_.erase(starts_.find(place.start));
  const auto& leaving = home->second.jobs.at(place);
  auto& turns = tenants_.at(leaving.tenant);
  if (turns.next_start == place.start + leaving.cost)  // Otherwise a tenant would pay for all that is refused.
    turns.next_start = place.start;
  if (--turns.waiting == 0)
    tenants_.erase(leaving.tenant);
  home->second.by_age.erase(place.number);
  home->second.jobs.erase(place);
  if (home->second.jobs.empty())
    lanes_.erase(home);
  return true;
}

void job_queue::erase_if(const std::function<bool(const entry&)>& unwanted) {
  std::vector<sequence_id> ids;
  for (const auto& [key, waiting] : lanes_)
    for (const auto& [place, each] : waiting.jobs)
      if (unwanted(each))
        ids.push_back(each.job.sequence().id());
  for (const auto id : ids)
    erase(id);
}

job_queue::turn job_queue::turn_in(lane_map::iterator home, time_point now) {
  const auto& waiting = home->second;
  const auto& first = waiting.jobs.begin()->first;
  const auto& oldest = waiting.by_age.begin()->second;
  if (first.resumed == oldest.resumed && waiting.turns.favours_oldest(now - waiting.oldest().arrived))
    return {home, oldest, {oldest.resumed, utmost, oldest.number}};
  return {home, first, first};
}

/// The lanes of a model compete for its workers, so a job passes the older ones of them all.
void job_queue::note_taken(lane_map::iterator home, std::uint64_t number) {
  const auto& model = std::get<0>(home->first);
  for (auto each = lanes_.lower_bound({model, 0, 0}); each != lanes_.end() && std::get<0>(each->first) == model; ++each)
    if (const bool passed = each->second.by_age.begin()->first < number; passed || each == home)
      each->second.turns.note_turn(passed);
}

void job_queue::serve(time_point now, const taker& take) {
  const auto goes_later = [](const turn& a, const turn& b) { return b.among_lanes < a.among_lanes; };
  std::priority_queue<turn, std::vector<turn>, decltype(goes_later)> open;
  for (auto each = lanes_.begin(); each != lanes_.end(); ++each)
    open.push(turn_in(each, now));
  while (!open.empty()) {
    const auto next = open.top();
    open.pop();
    auto& jobs = next.home->second.jobs;
    const auto offer = [&](entry& job, std::uint64_t passed) {
      const auto id = job.job.sequence().id();
      if (!take(job, passed))
        return false;
      note_taken(next.home, job.number);
      virtual_time_ = std::max(virtual_time_, *starts_.begin());  // An urgent job may be far ahead of its turn.
      const bool has_more = jobs.size() > 1;
      erase(id);
      if (has_more)
        open.push(turn_in(next.home, now));
      return true;
    };
    if (offer(jobs.at(next.job), 0))
      continue;
    auto urgent = jobs.lower_bound({false, utmost, 0});
    if (urgent == jobs.end() || urgent->first.worth <= jobs.begin()->first.worth)
      urgent = jobs.begin();
    if (urgent->first.worth > next.job.worth)
      offer(urgent->second, next.job.number);
  }
}

time_point::duration job_queue::longest_wait(time_point now) const {
  time_point::duration longest{};
  for (const auto& [key, waiting] : lanes_)
    longest = std::max(longest, now - waiting.oldest().arrived);
  return longest;
}

}  // namespace dynamo
