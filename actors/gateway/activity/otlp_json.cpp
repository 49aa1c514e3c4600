#include "actors/gateway/activity/otlp_json.hpp"

#include <nlohmann/json.hpp>

namespace dynamo {
namespace {

constexpr int internal_span = 1;
constexpr int server_span = 2;
constexpr int failed_span = 2;

json text_attribute(std::string_view key, std::string_view text) {
  return {{"key", key}, {"value", {{"stringValue", text}}}};
}

json count_attribute(std::string_view key, std::uint64_t count) {
  return {{"key", key}, {"value", {{"intValue", std::to_string(count)}}}};
}

json span_of(const request_record& record, const trace_context& trace, std::string_view name, double from_ms,
             double to_ms) {
  const auto nanoseconds = [&](double ms) {
    return std::to_string((record.arrival.time_since_epoch() + from_seconds(ms / 1000)) / std::chrono::nanoseconds{1});
  };
  return {{"traceId", trace.trace_id},
          {"spanId", fmt::format("{:016x}", random_id())},
          {"parentSpanId", trace.parent_id},
          {"traceState", trace.state},
          {"name", name},
          {"kind", internal_span},
          {"startTimeUnixNano", nanoseconds(from_ms)},
          {"endTimeUnixNano", nanoseconds(to_ms)}};
}

json attributes_of(const request_record& record) {
  auto list =
      json::array({text_attribute("gen_ai.request.model", record.model), text_attribute("dynamo.request_id", record.id),
                   count_attribute("gen_ai.usage.input_tokens", record.usage.prompt_tokens),
                   count_attribute("gen_ai.usage.output_tokens", record.usage.completion_tokens)});
  for (const auto& [key, count] : {std::pair{"dynamo.cached_tokens", record.usage.cached_tokens},
                                   {"dynamo.prefill_worker", record.prefill.prefill_worker()},
                                   {"dynamo.decode_worker", record.prefill.decode_worker()},
                                   {"dynamo.failovers", record.failovers},
                                   {"dynamo.moves", record.moves}})
    list.push_back(count_attribute(key, count));
  for (const auto& [key, text] : {std::pair{"error.type", record.error_type},
                                  {"dynamo.tenant", record.tenant},
                                  {"dynamo.routing_policy", record.prefill.routing().policy()}})
    if (!text.empty())
      list.push_back(text_attribute(key, text));
  return list;
}

void add_spans(const request_record& record, trace_context trace, json& spans) {
  auto whole = span_of(record, trace, record.endpoint, 0, record.total_ms);
  whole["kind"] = server_span;
  whole["attributes"] = attributes_of(record);
  if (!record.error_type.empty())
    whole["status"] = {{"code", failed_span}, {"message", record.error_type}};
  trace.parent_id = whole["spanId"];
  spans.push_back(std::move(whole));
  // Workers report durations, not times, so the phases are laid out backwards from the end.
  const auto phases = record.phases();
  auto end_ms = record.total_ms;
  for (auto phase = phases.rbegin(); phase != phases.rend(); ++phase) {
    const auto start_ms = std::max(end_ms - phase->ms, 0.0);
    if (phase->ms > 0)
      spans.push_back(span_of(record, trace, phase->name, start_ms, std::exchange(end_ms, start_ms)));
  }
}

}  // namespace

std::string describe_spans(std::span<const std::shared_ptr<const request_record>> records, std::string_view service) {
  json scope{{"scope", {{"name", "dynamo"}}}, {"spans", json::array()}};
  for (const auto& record : records)
    add_spans(*record, record->trace.value_or(trace_context{}), scope["spans"]);
  json resource{{"resource", {{"attributes", json::array({text_attribute("service.name", service)})}}}};
  resource["scopeSpans"].push_back(std::move(scope));
  json request;
  request["resourceSpans"].push_back(std::move(resource));
  return dump_json(request);
}

}  // namespace dynamo
