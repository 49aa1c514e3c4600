#include "actors/gateway/metrics/model_meters.hpp"

#include <cmath>
#include <utility>

namespace dynamo::metrics {

prometheus::Histogram::BucketBoundaries decades(int low, int high) {
  // A division gives the double that is nearest to the decimal; a multiplication by 0.001 need not.
  const auto scaled = [](int digit, int power) {
    return power < 0 ? digit / std::pow(10.0, -power) : digit * std::pow(10.0, power);
  };
  prometheus::Histogram::BucketBoundaries bounds;
  for (int power = low; power < high; ++power)
    for (const int digit : {1, 2, 5})
      bounds.push_back(scaled(digit, power));
  bounds.push_back(scaled(1, high));
  return bounds;
}

model_meters::model_meters(std::string name)
    : request_seconds{decades(-2, 3)},
      first_token_seconds{decades(-3, 3)},
      inter_token_seconds{decades(-3, 1)},
      input_sequence_tokens{decades(1, 6)},
      output_sequence_tokens{decades(1, 5)},
      cached_tokens{decades(1, 6)},
      name_{std::move(name)} {}

void model_meters::count(const request_outcome& outcome) {
  const std::scoped_lock lock{mutex_};
  ++outcomes_[outcome];
}

void model_meters::expose_outcomes(exposition& out) const {
  const auto outcomes = [this] {
    const std::scoped_lock lock{mutex_};
    return outcomes_;
  }();
  std::map<std::string_view, std::uint64_t> rejections;
  std::map<request_outcome, std::uint64_t> cancellations;
  // A rate misses the first event of a series that does not start at 0.
  for (const std::string_view endpoint : {"chat_completions", "completions"}) {
    rejections[endpoint] = 0;
    for (const bool streams : {false, true})
      cancellations[{endpoint, streams, cancelled_error}] = 0;
  }
  const auto kind_of = [this](const request_outcome& outcome) {
    return labels{{"model", name_},
                  {"endpoint", std::string{outcome.endpoint}},
                  {"request_type", outcome.streams ? "stream" : "unary"}};
  };
  for (const auto& [outcome, requests] : outcomes) {
    out.counter("dynamo_frontend_requests_total", "Requests that have ended",
                with(kind_of(outcome), {{"status", outcome.error_type.empty() ? "success" : "error"},
                                        {"error_type", std::string{outcome.error_type}}}),
                requests);
    if (outcome.error_type == cancelled_error)
      cancellations[outcome] = requests;
    rejections[outcome.endpoint] += outcome.error_type == overload_error ? requests : 0;
  }
  for (const auto& [outcome, requests] : cancellations)
    out.counter("dynamo_frontend_model_cancellation_total", "Requests that their clients gave up", kind_of(outcome),
                requests);
  for (const auto& [endpoint, requests] : rejections)
    out.counter("dynamo_frontend_model_rejection_total", "Requests refused for overload",
                {{"model", name_}, {"endpoint", std::string{endpoint}}}, requests);
}

void model_meters::expose_traffic(exposition& out) const {
  const labels model{{"model", name_}};
  for (const auto* name : {"dynamo_frontend_active_requests", "dynamo_frontend_inflight_requests"})
    out.gauge(name, "Requests that have not ended", model, active_requests);
  out.gauge("dynamo_frontend_queued_requests", "Requests that wait for their first token", model, queued_requests);
  out.counter("dynamo_frontend_output_tokens_total", "Tokens generated", model, output_tokens);
  for (const auto& [type, count] : {std::pair{"new_request", &failovers_before_output},
                                    {"ongoing_request", &failovers_in_output},
                                    {"drain", &moves}})
    out.counter("dynamo_frontend_model_migration_total", "Times that a sequence has changed workers",
                with(model, {{"migration_type", type}}), *count);
  for (std::size_t i = 0; i < speculations_.size(); ++i)
    out.counter("dynamo_frontend_speculative_prefills_total", "Speculative prefills that have ended or been skipped",
                with(model, {{"outcome", speculation_names[i]}}), speculations_[i]);
  out.histogram("dynamo_frontend_request_duration_seconds", "Time from a request's arrival to its end", model,
                request_seconds);
  out.histogram("dynamo_frontend_time_to_first_token_seconds", "Time from a request's arrival to its first token",
                model, first_token_seconds);
  out.histogram("dynamo_frontend_inter_token_latency_seconds", "Time between two tokens of one choice", model,
                inter_token_seconds);
  out.histogram("dynamo_frontend_input_sequence_tokens", "Prompt tokens of a request", model, input_sequence_tokens);
  out.histogram("dynamo_frontend_output_sequence_tokens", "Tokens generated for a request", model,
                output_sequence_tokens);
  out.histogram("dynamo_frontend_cached_tokens", "Prompt tokens of a request that were in a cache", model,
                cached_tokens);
}

}  // namespace dynamo::metrics
