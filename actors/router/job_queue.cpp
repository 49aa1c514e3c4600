#include "actors/router/job_queue.hpp"

#include <algorithm>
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
  std::vector<lane*> open;
  for (auto& each : lanes_)
    open.push_back(&each.second);
  while (!open.empty()) {
    const auto next = std::ranges::min_element(
        open, {}, [](const lane* jobs) { return std::pair{!jobs->front().job.resumed(), jobs->front().arrived}; });
    auto& first = (*next)->front();
    const auto id = first.job.sequence().id();
    const bool taken = take(first);
    if (!taken || (*next)->size() == 1)
      open.erase(next);
    if (taken)
      erase(id);
  }
}

time_point::duration job_queue::longest_wait(time_point now) const {
  time_point::duration longest{};
  for (const auto& [key, jobs] : lanes_)
    longest = std::max(longest, now - jobs.front().arrived);
  return longest;
}

}  // namespace dynamo
