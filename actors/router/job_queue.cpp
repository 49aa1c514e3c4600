#include "actors/router/job_queue.hpp"

#include <algorithm>
#include <queue>
#include <utility>

namespace dynamo {

void job_queue::push(pb::Job job, time_point now) {
  const auto& sequence = job.sequence();
  const auto id = sequence.id();
  if (places_.contains(id))
    return;
  const auto home =
      lanes_.try_emplace({sequence.model(), sequence.pinned_prefill_worker(), sequence.pinned_decode_worker()}).first;
  auto& jobs = home->second;
  const auto before =
      job.resumed() ? std::ranges::find_if(jobs, [](const entry& each) { return !each.job.resumed(); }) : jobs.end();
  const auto added = jobs.insert(before, {std::move(job), now, size()});
  places_[id] = {home, added};
}

bool job_queue::erase(sequence_id id) {
  const auto place = places_.extract(id);
  if (!place)
    return false;
  const auto [home, job] = place.mapped();
  home->second.erase(job);
  if (home->second.empty())
    lanes_.erase(home);
  return true;
}

void job_queue::erase_if(const std::function<bool(const entry&)>& unwanted) {
  std::vector<sequence_id> ids;
  for (const auto& [key, jobs] : lanes_)
    for (const auto& each : jobs)
      if (unwanted(each))
        ids.push_back(each.job.sequence().id());
  for (const auto id : ids)
    erase(id);
}

void job_queue::serve(const std::function<bool(entry&)>& take) {
  const auto goes_later = [](const lane* a, const lane* b) {
    return std::pair{!a->front().job.resumed(), a->front().arrived} >
           std::pair{!b->front().job.resumed(), b->front().arrived};
  };
  std::priority_queue<lane*, std::vector<lane*>, decltype(goes_later)> open;
  for (auto& each : lanes_)
    open.push(&each.second);
  while (!open.empty()) {
    auto* jobs = open.top();
    open.pop();
    const auto id = jobs->front().job.sequence().id();
    if (!take(jobs->front()))
      continue;
    const bool has_more = jobs->size() > 1;
    erase(id);
    if (has_more)
      open.push(jobs);
  }
}

time_point::duration job_queue::longest_wait(time_point now) const {
  time_point::duration longest{};
  for (const auto& [key, jobs] : lanes_)
    longest = std::max(longest, now - jobs.front().arrived);
  return longest;
}

}  // namespace dynamo
