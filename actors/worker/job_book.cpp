#include "actors/worker/job_book.hpp"

#include <utility>

#include "transport/error.hpp"

namespace dynamo {

bool job_book::open(const pb::Job& job) {
  return jobs_.try_emplace(job.sequence().id(), owners{job.gateway(), job.router()}).second;
}

void job_book::add_update(pb::SequenceUpdate update) {
  const auto gateway = jobs_.at(update.id()).gateway;
  if (update.finish() != pb::UNFINISHED)
    close(update.id());
  *reports_[gateway].add_updates() = std::move(update);
}

void job_book::fail(sequence_id id, const absl::Status& cause) {
  add_update(failed_update(id, cause));
}

void job_book::close(sequence_id id) {
  if (const auto job = jobs_.extract(id))
    releases_[job.mapped().router].add_ended(id);
}

void job_book::hand_over(sequence_id id) {
  if (const auto job = jobs_.extract(id))
    releases_[job.mapped().router].add_prefilled(id);
}

void job_book::answer_inquiry(replica_id router, sequence_id id) {
  if (!jobs_.contains(id))
    releases_[router].add_missing(id);
}

std::vector<sequence_id> job_book::orphans() const {
  std::vector<sequence_id> result;
  for (const auto& [id, job] : jobs_)
    if (!context_.members().has(job.gateway))
      result.push_back(id);
  return result;
}

void job_book::flush(pb::Load load) {
  // Routers first: a client that has its last token may send its next request at once.
  for (auto& entry : releases_)
    tell<pb::ToRouter>(context_, entry.first, [&](auto& message) { message.mutable_released()->Swap(&entry.second); });
  releases_.clear();

  load.set_active_requests(jobs_.size());
  if (auto encoded = load.SerializeAsString(); encoded != reported_load_) {
    reported_load_ = std::move(encoded);
    for (const auto* gateway : context_.members().with_role(pb::GATEWAY))
      reports_.try_emplace(gateway->id());
  }
  for (auto& entry : reports_) {
    *entry.second.mutable_load() = load;
    tell<pb::ToGateway>(context_, entry.first, [&](auto& message) { message.mutable_report()->Swap(&entry.second); });
  }
  reports_.clear();
}

}  // namespace dynamo
