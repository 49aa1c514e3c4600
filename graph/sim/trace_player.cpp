#include "graph/sim/trace_player.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <utility>

#include "engine/timing/slo.hpp"
#include "graph/sim/summary.hpp"
#include "transport/error.hpp"

namespace dynamo::sim {
namespace {

/// Longer than any timeout that a graph can set.
constexpr std::chrono::hours longest_silence{25};

constexpr std::uint64_t most_open_tokens = 500'000'000;

}  // namespace

trace_player::trace_player(const trace& load, std::vector<destination> destinations, const run_options& options,
                           virtual_clock& clock, const virtual_cluster& cluster, run_result& result)
    : load_{load},
      destinations_{std::move(destinations)},
      options_{options},
      clock_{clock},
      cluster_{cluster},
      result_{result},
      total_{load.requests.size() * options.copies} {}

void trace_player::start() {
  result_.requests.reserve(total_);
  for (std::size_t client = 0; client < std::min<std::size_t>(options_.clients, total_); ++client)
    clock_.after(from_seconds(options_.ramp * static_cast<double>(client) / options_.clients),
                 [this] { serve_next_client(); });
  if (options_.clients == 0)
    for (std::uint32_t copy = 0; copy < options_.copies; ++copy)
      await_arrival(copy, load_.requests.size() * copy / options_.copies, 0);
}

/// A copy begins at the request `first`, and goes on from the trace's end to its start.
void trace_player::await_arrival(std::uint32_t copy, std::size_t first, std::size_t sent) {
  const auto& requests = load_.requests;
  if (sent == requests.size())
    return;
  const auto index = (first + sent) % requests.size();
  const double offset =
      requests[index].arrival - requests[first].arrival + (index < first ? requests.back().arrival : 0);
  clock_.after(virtual_clock::origin + from_seconds(offset / options_.speedup) - clock_.now(), [=, this] {
    arrive(index, copy);
    await_arrival(copy, first, sent + 1);
  });
}

void trace_player::serve_next_client() {
  if (const auto number = result_.requests.size(); number < total_)
    arrive(number % load_.requests.size(), static_cast<std::uint32_t>(number / load_.requests.size()));
}

void trace_player::arrive(std::size_t index, std::uint32_t copy) {
  const auto& request = load_.requests[index];
  const auto& timing = *destinations_[request.model].timing;
  const auto number = result_.requests.size();
  double unloaded = timing.unloaded_prefill_seconds(request.input_tokens);
  for (const auto& image : request.images)
    unloaded += image.tokens * destinations_[request.model].tower->image_token_seconds;
  const double limit = ttft_limit(result_.slo, unloaded);
  result_.requests.push_back(
      {.arrival = clock_.seconds(), .ttft_limit = static_cast<float>(limit), .input_tokens = request.input_tokens});
  open_tokens_ += request.input_tokens;
  last_news_ = clock_.now();
  clock_.after(from_seconds(timing.request_seconds), [=, this] { submit(number, index, copy); });
}

void trace_player::submit(std::size_t number, std::size_t index, std::uint32_t copy) {
  const auto& request = load_.requests[index];
  std::vector<dispatcher::submission> choices(1);
  auto& sequence = choices[0].sequence;
  sequence.set_id(number + 1);
  sequence.set_model(destinations_[request.model].model);
  make_prompt(load_, index, copy, sequence);
  choices[0].image_files.assign(request.images.size(), no_file_);
  sequence.mutable_sampling()->set_top_p(1);
  sequence.mutable_sampling()->set_repetition_penalty(1);
  sequence.mutable_stop()->set_max_tokens(request.output_tokens);
  sequence.mutable_stop()->set_min_tokens(request.output_tokens);
  sequence.mutable_hints()->set_strict_priority(request.strict_priority);
  sequence.mutable_hints()->set_priority(request.priority);
  choices[0].on_update = [this, number](const pb::SequenceUpdate& update) { on_update(number, update); };
  const auto& gateways = cluster_.gateways();
  if (const auto status = gateways[number % gateways.size()]->submit(std::move(choices)); !status.ok())
    on_update(number, failed_update(0, status));
}

void trace_player::on_update(std::size_t number, const pb::SequenceUpdate& update) {
  auto& outcome = result_.requests[number];
  last_news_ = clock_.now();
  if (outcome.output_tokens == 0) {
    outcome.ttft = static_cast<float>(clock_.seconds() - outcome.arrival);
    outcome.cached_tokens = update.prefill().cached_tokens();
    if (outcome.ttft > outcome.ttft_limit)
      note_miss(outcome);
  }
  outcome.output_tokens += update.tokens_size();
  outcome.failovers += update.failovers();
  if (update.finish() == pb::UNFINISHED)
    return;
  conclude(outcome, from_proto(update.error()));
  if (options_.progress)
    options_.progress(static_cast<double>(ended_) / static_cast<double>(total_));
  if (options_.clients > 0)
    serve_next_client();
}

void trace_player::conclude(request_outcome& outcome, const absl::Status& status) {
  using enum request_outcome::end;
  ++ended_;
  open_tokens_ -= outcome.input_tokens;
  outcome.how = absl::IsResourceExhausted(status) ? refused : failed;
  if (status.ok()) {
    outcome.how = served;
  } else {
    auto kind = message_of(status);
    std::erase_if(kind, absl::ascii_isdigit);
    ++errors_.try_emplace(kind, error_count{message_of(status)}).first->second.requests;
  }
  if (outcome.output_tokens > 1)
    outcome.itl = static_cast<float>((clock_.seconds() - outcome.arrival - outcome.ttft) / (outcome.output_tokens - 1));
  if (outcome.ttft > outcome.ttft_limit)
    return;
  outcome.met_slo = status.ok() && outcome.itl <= static_cast<float>(itl_limit(result_.slo));
  if (!outcome.met_slo)
    note_miss(outcome);
}

void trace_player::note_miss(const request_outcome& outcome) {
  const double attainable = static_cast<double>(total_ - ++misses_) / static_cast<double>(total_);
  if (options_.stops_when_beyond_capacity && (attainable < capacity_attainment || has_starved(outcome)))
    result_.was_stopped = true;
}

absl::Status trace_player::check_memory() const {
  if (open_tokens_ <= most_open_tokens)
    return absl::OkStatus();
  return invalid(
      "the requests in flight have more than the limit of {} prompt tokens; lower the load, or the gateway's "
      "max_sequences",
      most_open_tokens);
}

bool trace_player::is_stuck() const {
  return ended_ < result_.requests.size() && clock_.now() - last_news_ > longest_silence;
}

void trace_player::finish() {
  for (auto& outcome : result_.requests) {
    if (outcome.how != request_outcome::end::unfinished || result_.was_stopped)
      continue;
    if (outcome.output_tokens == 0)
      outcome.ttft = static_cast<float>(clock_.seconds() - outcome.arrival);
    conclude(outcome, absl::DeadlineExceededError("the request was never answered"));
  }
  for (const auto& [kind, counted] : errors_)
    result_.errors.emplace_back(counted.example, counted.requests);
  std::ranges::stable_sort(result_.errors, std::greater{}, [](const auto& error) { return error.second; });
}

}  // namespace dynamo::sim
