#include "actors/worker/job_book.hpp"

#include <utility>

#include "transport/error.hpp"

namespace dynamo {

namespace {

/// Gives a router time to see the peer that this worker sees.
constexpr std::chrono::milliseconds last_resort_stay{500};

}  // namespace

bool job_book::open(const pb::Job& job) {
  const auto& sequence = job.sequence();
  const auto [entry, is_new] = jobs_.try_emplace(sequence.id());
  if (!is_new)
    return false;
  entry->second = {.gateway = job.gateway(),
                   .router = job.router(),
                   .generates = job.decode_worker() == context_.id(),
                   .idle = sequence.hints().idle(),
                   .stays_until = job.last_resort() ? context_.now() + last_resort_stay : time_point{},
                   .max_length = std::int64_t{sequence.prompt_size()} + sequence.stop().max_tokens(),
                   .output_tokens = sequence.output_size(),
                   .opened = context_.now(),
                   .routing = job.routing()};
  counts_.set_requests(counts_.requests() + 1);
  return true;
}

void job_book::note_arrival(sequence_id id) {
  statuses_[jobs_.at(id).router].add_arrived(id);
}

void job_book::add_update(pb::SequenceUpdate update) {
  auto& job = jobs_.at(update.id());
  const auto gateway = job.gateway;
  job.output_tokens += update.tokens_size();
  if (update.has_prefill() && job.routing) {
    *update.mutable_prefill()->mutable_routing() = *std::exchange(job.routing, std::nullopt);
    statuses_[job.router].add_prefilled(update.id());
  }
  if (update.finish() == pb::FAILED)
    counts_.set_errors(counts_.errors() + 1);
  else if (update.finish() != pb::UNFINISHED && update.finish() != pb::MOVED && !job.idle)
    statuses_[job.router].add_output_lengths(job.output_tokens);
  if (update.finish() != pb::UNFINISHED)
    close(update.id());
  *reports_[gateway].add_updates() = std::move(update);
}

void job_book::fail(sequence_id id, const absl::Status& cause) {
  add_update(failed_update(id, cause));
}

pb::WorkerStatus* job_book::settle(sequence_id id) {
  const auto job = jobs_.extract(id);
  if (!job)
    return nullptr;
  counts_.set_finished_requests(counts_.finished_requests() + 1);
  counts_.set_request_seconds(counts_.request_seconds() + to_milliseconds(context_.now() - job.mapped().opened) / 1000);
  return &statuses_[job.mapped().router];
}

void job_book::close(sequence_id id) {
  if (auto* status = settle(id))
    status->add_ended(id);
}

void job_book::hand_over(sequence_id id) {
  if (auto* status = settle(id))
    status->add_prefilled(id);
}

void job_book::report_missing(replica_id router, sequence_id id, std::initializer_list<replica_id> avoid) {
  auto& lost = *statuses_[router].add_missing();
  lost.set_id(id);
  lost.mutable_workers()->Assign(avoid.begin(), avoid.end());
}

void job_book::give_back(sequence_id id, std::initializer_list<replica_id> avoid) {
  report_missing(jobs_.at(id).router, id, avoid);
  settle(id);
}

bool job_book::may_move(sequence_id id, std::int64_t pool_tokens) const {
  const auto& job = jobs_.at(id);
  return job.stays_until <= context_.now() && job.max_length <= pool_tokens;
}

std::vector<sequence_id> job_book::orphans() const {
  std::vector<sequence_id> result;
  for (const auto& [id, job] : jobs_)
    if (job.generates && !context_.members().has(job.gateway))
      result.push_back(id);
  return result;
}

std::map<replica_id, pb::WorkerStatus> job_book::take_statuses() {
  return std::exchange(statuses_, {});
}

void job_book::flush(pb::Load& load) {
  load.MergeFrom(counts_);
  load.set_active_requests(jobs_.size());
  gateways_.send(load, std::exchange(reports_, {}));
}

}  // namespace dynamo
