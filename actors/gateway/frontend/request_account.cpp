#include "actors/gateway/frontend/request_account.hpp"

#include <array>
#include <cmath>

#include "actors/gateway/access/tenant.hpp"
#include "actors/gateway/activity/span_exporter.hpp"
#include "actors/gateway/metrics/gateway_meters.hpp"
#include "actors/gateway/metrics/model_meters.hpp"
#include "base/log.hpp"

namespace dynamo {
namespace {

std::string_view endpoint_name(endpoint route) {
  constexpr std::array names{"chat_completions",   "completions", "responses",
                             "anthropic_messages", "embeddings",  "embedded"};
  return names.at(static_cast<std::size_t>(route));
}

std::string_view error_type(const absl::Status& outcome) {
  switch (outcome.code()) {
    case absl::StatusCode::kOk:
      return "";
    case absl::StatusCode::kCancelled:
      return metrics::cancelled_error;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kPermissionDenied:
      return "validation";
    case absl::StatusCode::kNotFound:
      return "not_found";
    case absl::StatusCode::kResourceExhausted:
      return field_of(outcome) == allowance_field ? "rate_limit" : metrics::overload_error;
    case absl::StatusCode::kUnavailable:
      return "unavailable";
    default:
      return "internal";
  }
}

double seconds_in(time_point::duration duration) {
  return std::chrono::duration<double>{duration}.count();
}

double rounded_milliseconds(time_point::duration duration) {
  return std::round(to_milliseconds(duration) * 10) / 10;
}

}  // namespace

request_account::request_account(request_meters meters, request_origin origin, time_point now)
    : meters_{std::move(meters)}, origin_{std::move(origin)} {
  if (origin_.id.empty())
    origin_.id = fmt::format("{:x}", random_id());
  origin_.received = origin_.received.value_or(now);
  if (!origin_.trace && meters_.spans)
    origin_.trace = meters_.spans->start_trace();
  ++meters_.model->active_requests;
  ++meters_.model->queued_requests;
}

request_account::~request_account() {
  finish(absl::InternalError("the request was dropped"), std::chrono::steady_clock::now());
}

void request_account::keep(std::unique_ptr<tenant_seat> seat) {
  const std::scoped_lock lock{mutex_};
  if (!finished_)
    seat_ = std::move(seat);
}

void request_account::on_update(std::uint32_t choice, const pb::SequenceUpdate& update, std::size_t tokens,
                                time_point now) {
  const std::scoped_lock lock{mutex_};
  if (finished_)
    return;
  if (choice >= choices_.size())
    choices_.resize(choice + 1);
  auto& pace = choices_[choice];
  if (update.failovers() > 0 || update.moves() > 0) {
    auto& model = *meters_.model;
    (pace.last_token ? model.failovers_in_output : model.failovers_before_output) += update.failovers();
    model.moves += update.moves();
    failovers_ += update.failovers();
    moves_ += update.moves();
  }
  if (update.has_prefill())
    on_placed(pace, update.prefill(), now);
  if (tokens > 0)
    on_tokens(pace, tokens, now);
}

void request_account::on_placed(choice_pace& choice, const pb::Prefill& prefill, time_point now) {
  if (!first_token_)
    prefill_ = prefill;
  prefill_.set_prefill_worker(prefill.prefill_worker());
  prefill_.set_decode_worker(prefill.decode_worker());
  if (!choice.last_token)
    meters_.gateway->worker(prefill.prefill_worker())->first_token_seconds = seconds_in(now - *origin_.received);
  choice.worker = meters_.gateway->worker(prefill.decode_worker());
  if (prefill.has_routing())
    meters_.gateway->router(prefill.routing().router())->observe(prefill.routing());
}

void request_account::on_tokens(choice_pace& choice, std::size_t tokens, time_point now) {
  auto& model = *meters_.model;
  usage_.completion_tokens += tokens;
  model.output_tokens += tokens;
  if (seat_)
    seat_->count_output(tokens);
  if (!first_token_) {
    first_token_ = now;
    --model.queued_requests;
    model.first_token_seconds.Observe(seconds_in(now - *origin_.received));
  }
  if (const auto before = std::exchange(choice.last_token, now)) {
    const auto gap = seconds_in(now - *before) / static_cast<double>(tokens);
    for (std::size_t i = 0; i < tokens; ++i)
      model.inter_token_seconds.Observe(gap);
    if (choice.worker)
      choice.worker->inter_token_seconds.store(gap, std::memory_order_relaxed);
  }
}

void request_account::on_prompt(std::uint64_t tokens, const pb::Prefill& served) {
  const std::scoped_lock lock{mutex_};
  usage_.prompt_tokens += tokens;
  usage_.cached_tokens += served.cached_tokens();
  const auto& more = served.restored();
  restored_.set_host_tokens(restored_.host_tokens() + more.host_tokens());
  restored_.set_disk_tokens(restored_.disk_tokens() + more.disk_tokens());
  restored_.set_object_tokens(restored_.object_tokens() + more.object_tokens());
  restored_.set_peer_tokens(restored_.peer_tokens() + more.peer_tokens());
  restored_.set_ms(restored_.ms() + more.ms());
  if (served.has_pin())
    pinned_tokens_ = pinned_tokens_.value_or(0) + served.pin().tokens();
}

void request_account::finish(const absl::Status& outcome, time_point now) {
  const std::scoped_lock lock{mutex_};
  if (std::exchange(finished_, true))
    return;
  auto& model = *meters_.model;
  model.request_seconds.Observe(seconds_in(now - *origin_.received));
  if (first_token_) {
    model.input_sequence_tokens.Observe(static_cast<double>(usage_.prompt_tokens));
    model.cached_tokens.Observe(static_cast<double>(usage_.cached_tokens));
    model.output_sequence_tokens.Observe(static_cast<double>(usage_.completion_tokens));
  } else {
    --model.queued_requests;
  }
  if (absl::IsCancelled(outcome) && origin_.route != endpoint::embedded)
    ++meters_.gateway->disconnected_clients;
  model.count({endpoint_name(origin_.route), origin_.streams, error_type(outcome)});
  --model.active_requests;
  // A client that leaves pays for its prompt, which may well have been computed.
  if (seat_ && !absl::IsCancelled(outcome) && (outcome.ok() || !first_token_))
    seat_->settle(usage_.prompt_tokens);
  seat_ = nullptr;
  write_log(outcome, now);
  publish(outcome, now);
}

void request_account::publish(const absl::Status& outcome, time_point now) {
  const auto received = *origin_.received;
  const auto record = std::make_shared<const request_record>(request_record{
      .id = origin_.id,
      .model = meters_.model->name(),
      .tenant = origin_.payer ? origin_.payer->name() : "",
      .endpoint = endpoint_name(origin_.route),
      .error_type = error_type(outcome),
      .trace = origin_.trace,
      .arrival = std::chrono::system_clock::now() - (now - received),
      .usage = usage_,
      .first_token_ms = first_token_ ? std::optional{to_milliseconds(*first_token_ - received)} : std::nullopt,
      .total_ms = to_milliseconds(now - received),
      .prefill = std::move(prefill_),
      .failovers = failovers_,
      .moves = moves_});
  meters_.gateway->recent.add(record);
  if (meters_.spans)
    meters_.spans->add(record);
}

void request_account::write_log(const absl::Status& outcome, time_point now) const {
  std::vector<log_field> fields{{"request_id", origin_.id},
                                {"model", meters_.model->name()},
                                {"endpoint", endpoint_name(origin_.route)},
                                {"status", outcome.ok() ? "success" : "error"}};
  if (origin_.payer)
    fields.emplace_back("tenant", origin_.payer->name());
  if (origin_.trace)
    fields.emplace_back("trace_id", origin_.trace->trace_id);
  if (!outcome.ok())
    fields.emplace_back("error_type", error_type(outcome));
  // The messages of other errors may quote the request.
  if (absl::IsUnavailable(outcome) || absl::IsResourceExhausted(outcome))
    fields.emplace_back("reason", std::string_view{outcome.message().data(), outcome.message().size()});
  if (first_token_ || outcome.ok())
    fields.emplace_back("prompt_tokens", usage_.prompt_tokens);
  if (first_token_)
    fields.insert(fields.end(), {{"cached_tokens", usage_.cached_tokens},
                                 {"completion_tokens", usage_.completion_tokens},
                                 {"prefill_worker", prefill_.prefill_worker()},
                                 {"decode_worker", prefill_.decode_worker()},
                                 {"ttft_ms", rounded_milliseconds(*first_token_ - *origin_.received)}});
  for (const auto& [name, tokens] : {std::pair{"host_tokens", restored_.host_tokens()},
                                     {"disk_tokens", restored_.disk_tokens()},
                                     {"object_tokens", restored_.object_tokens()},
                                     {"peer_tokens", restored_.peer_tokens()}})
    if (tokens > 0)
      fields.emplace_back(name, tokens);
  if (restored_.ms() > 0)
    fields.emplace_back("restore_ms", std::round(restored_.ms() * 10) / 10);
  if (pinned_tokens_)
    fields.emplace_back("pinned_tokens", *pinned_tokens_);
  fields.insert(
      fields.end(),
      {{"total_ms", rounded_milliseconds(now - *origin_.received)}, {"failovers", failovers_}, {"moves", moves_}});
  log_event(origin_.route == endpoint::embedded ? spdlog::level::debug : spdlog::level::info, "request ended", fields);
}

}  // namespace dynamo
