#include "actors/gateway/frontend/running_request.hpp"

#include <algorithm>
#include <utility>

#include "actors/gateway/access/tenant.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

time_point now() {
  return std::chrono::steady_clock::now();
}

}  // namespace

running_request::choice::choice(pb::Sequence unsent, choice_decoder text, bool first_of_prompt)
    : id{unsent.id()},
      prompt_tokens{static_cast<std::uint32_t>(unsent.prompt_size())},
      counts_prompt{first_of_prompt},
      sequence{std::move(unsent)},
      decoder{std::move(text)} {}

running_request::running_request(dispatcher& graph, event_sink sink, request_meters meters, request_origin origin)
    : graph_{graph}, sink_{std::move(sink)}, account_{std::move(meters), std::move(origin), now()} {}

running_request::~running_request() {
  for (auto& each : choices_)
    if (recorder_ && each.record.output_tokens > 0)
      recorder_->add(std::move(each.record));
}

void running_request::add_choice(pb::Sequence sequence, choice_decoder decoder, bool counts_prompt) {
  choices_.emplace_back(std::move(sequence), std::move(decoder), counts_prompt);
}

void running_request::speculate(next_turn turn, std::weak_ptr<speculator> taker) {
  next_turn_ = std::move(turn);
  speculator_ = std::move(taker);
}

void running_request::record(std::shared_ptr<trace_recorder> recorder, const std::string& model) {
  recorder_ = std::move(recorder);
  const auto arrival = std::chrono::system_clock::now();
  for (auto& each : choices_) {
    const auto& sequence = each.sequence;
    each.record = {.arrival = arrival,
                   .model = model,
                   .cache_salt = sequence.cache_salt(),
                   .prompt = {sequence.prompt().begin(), sequence.prompt().end()},
                   .strict_priority = sequence.hints().strict_priority(),
                   .priority = sequence.hints().priority(),
                   .image_token = sequence.image_token()};
    for (const auto& image : sequence.images())
      each.record.images.push_back({image.key(), image.tokens()});
  }
}

void running_request::await(std::shared_ptr<void> loading) {
  const std::scoped_lock lock{control_mutex_};
  loading_ = std::move(loading);
}

absl::Status running_request::take_seat() {
  tenant::claim wanted{.places = choices_.size(), .capacity = graph_.capacity().max_sequences};
  for (const auto& each : choices_)
    wanted.prompt_tokens += each.counts_prompt ? each.prompt_tokens : 0;
  DYNAMO_ASSIGN_OR_RETURN(auto seat, account_.payer()->seat(wanted, now()));
  for (auto& each : choices_)
    seat->mark(*each.sequence.mutable_hints());
  if (next_turn_)
    seat->mark(next_turn_->hints());
  account_.keep(std::move(seat));
  return absl::OkStatus();
}

absl::Status running_request::start(const std::vector<std::shared_ptr<const std::string>>& image_files) {
  if (account_.payer())
    DYNAMO_RETURN_IF_ERROR(take_seat());
  std::vector<dispatcher::submission> all;
  all.reserve(choices_.size());
  for (std::uint32_t index = 0; index < choices_.size(); ++index)
    all.push_back({std::move(choices_[index].sequence),
                   [self = shared_from_this(), index](const auto& update) { self->on_update(index, update); },
                   image_files});
  DYNAMO_RETURN_IF_ERROR(graph_.submit(std::move(all)));
  const std::scoped_lock lock{control_mutex_};
  started_ = true;
  if (cancelled_ || paused_)
    steer_choices();
  return absl::OkStatus();
}

void running_request::refuse(const absl::Status& why) {
  account_.finish(why, now());
}

void running_request::fail(const absl::Status& why) {
  if (cancelled_)
    return;
  account_.finish(why, now());
  cancel();
  sink_({.error = why});
}

void running_request::cancel() {
  cancelled_ = true;
  account_.finish(absl::CancelledError(), now());
  const std::scoped_lock lock{control_mutex_};
  loading_ = nullptr;
  if (started_)
    steer_choices();
}

void running_request::set_paused(bool paused) {
  const std::scoped_lock lock{control_mutex_};
  paused_ = paused;
  if (started_)
    steer_choices();
}

void running_request::steer_choices() {
  for (auto& each : choices_) {
    if (cancelled_ && each.running.exchange(false))
      graph_.cancel(each.id);
    else if (each.running)
      graph_.set_paused(each.id, paused_);
  }
}

void running_request::on_update(std::uint32_t index, const pb::SequenceUpdate& update) {
  const auto self = shared_from_this();  // A cancellation may destroy the observer that is calling.
  const std::scoped_lock lock{events_mutex_};
  auto& current = choices_[index];
  if (cancelled_ || !current.running)
    return;
  if (update.finish() != pb::UNFINISHED)
    current.running = false;

  if (update.has_prefill() && !current.prefill) {
    current.prefill = update.prefill();
  } else if (update.has_prefill()) {
    current.prefill->set_prefill_worker(update.prefill().prefill_worker());
    current.prefill->set_decode_worker(update.prefill().decode_worker());
    if (update.prefill().has_pin())  // The earlier one has gone with its worker.
      *current.prefill->mutable_pin() = update.prefill().pin();
  }

  if (update.has_usage() && current.prefill) {
    current.prefill->set_prompt_tokens(update.usage().prompt_tokens());
    current.prefill->set_cached_tokens(update.usage().cached_tokens());
  }

  // News of a failover alone must not release an echoed prompt, which would commit a stream to the status 200.
  const bool is_bare = update.tokens().empty() && update.finish() == pb::UNFINISHED;
  auto event = is_bare ? text_event{} : current.decoder.decode(update);
  event.choice = index;
  usage_.completion_tokens += event.tokens.size();
  current.record.output_tokens += event.tokens.size();
  account_.on_update(index, update, event.tokens.size(), now());
  if (event.finish || (!event.tokens.empty() && !(current.prefill && current.prefill->is_provisional())))
    count_prompt(current);
  const bool failed = update.finish() == pb::FAILED && !event.finish;
  if (event.finish)
    finish(current, event);
  event.so_far = usage_;
  if (next_turn_ && index == 0)
    next_turn_->add(event);
  const bool is_complete = event.usage.has_value();
  if (event.finish || !event.tokens.empty())
    sink_(std::move(event));
  if (is_complete && next_turn_)
    if (const auto taker = speculator_.lock())
      taker->offer(*std::move(next_turn_), account_.meters().model);
  if (failed)
    fail(from_proto(update.error()));
}

void running_request::count_prompt(choice& first) {
  if (!std::exchange(first.counts_prompt, false))
    return;
  const auto tokens = first.prefill ? first.prefill->prompt_tokens() : first.prompt_tokens;
  const auto cached_tokens = first.prefill ? first.prefill->cached_tokens() : 0;
  usage_.prompt_tokens += tokens;
  usage_.cached_tokens += cached_tokens;
  account_.on_prompt(tokens, first.prefill ? *first.prefill : pb::Prefill::default_instance());
}

void running_request::finish(choice& ended, text_event& event) {
  if (ended.running.exchange(false))
    graph_.cancel(ended.id);  // It ended on a stop string or a call, of which the worker knows nothing.
  event.prefill = ended.prefill;
  usage_.reasoning_tokens += ended.decoder.reasoning_tokens();
  if (++finished_choices_ < choices_.size())
    return;
  event.usage = usage_;
  account_.finish(absl::OkStatus(), now());  // Before the last event, so that a client who has it finds it counted.
}

request_handle& request_handle::operator=(request_handle&& other) noexcept {
  if (this != &other) {
    cancel();
    request_ = std::move(other.request_);
  }
  return *this;
}

request_handle::~request_handle() {
  cancel();
}

void request_handle::cancel() const {
  if (const auto running = request_.lock())
    running->cancel();
}

void request_handle::set_paused(bool paused) const {
  if (const auto running = request_.lock())
    running->set_paused(paused);
}

}  // namespace dynamo
