#include "actors/gateway/openai/activity_json.hpp"

#include <fmt/format.h>

#include <vector>

#include "actors/gateway/metrics/gateway_meters.hpp"
#include "actors/gateway/openai/nvext_reply.hpp"
#include "actors/gateway/openai/wire.hpp"

namespace dynamo::openai {
namespace {

std::int64_t epoch_ms(std::chrono::system_clock::time_point date) {
  return date.time_since_epoch() / std::chrono::milliseconds{1};
}

std::string describe_record(const request_record& record) {
  const auto text_or_null = [](std::string_view text) { return text.empty() ? "null" : quote(text); };
  std::vector<std::string> phases;
  for (const auto& [name, ms] : record.phases())
    phases.push_back(fmt::format(R"("{}":{:.3f})", name, ms));
  return fmt::format(
      R"({{"id":{},"model":{},"endpoint":"{}","tenant":{},"time_ms":{},"status":"{}","error_type":{},)"
      R"("prompt_tokens":{},"cached_tokens":{},"completion_tokens":{},"ttft_ms":{},"total_ms":{:.3f},"phases_ms":{{{}}},)"
      R"("prefill_worker":{},"decode_worker":{},"failovers":{},"moves":{},"routing":{}}})",
      quote(record.id), quote(record.model), record.endpoint, text_or_null(record.tenant), epoch_ms(record.arrival),
      record.error_type.empty() ? "success" : "error", text_or_null(record.error_type), record.usage.prompt_tokens,
      record.usage.cached_tokens, record.usage.completion_tokens,
      record.first_token_ms ? fmt::format("{:.3f}", *record.first_token_ms) : "null", record.total_ms,
      fmt::join(phases, ","), record.prefill.prefill_worker(), record.prefill.decode_worker(), record.failovers,
      record.moves, record.prefill.has_routing() ? describe_routing(record.prefill.routing()) : "null");
}

}  // namespace

std::string describe_activity(const frontend_set& gateway) {
  std::vector<std::string> requests;
  for (const auto& record : gateway.meters().recent.read(std::chrono::steady_clock::now()))
    requests.push_back(describe_record(*record));
  std::vector<std::string> decisions;
  for (const auto& [date, text] : gateway.graph().decisions())
    decisions.push_back(fmt::format(R"({{"time_ms":{},"text":{}}})", epoch_ms(date), quote(text)));
  return fmt::format(R"({{"requests":[{}],"decisions":[{}]}})", fmt::join(requests, ","), fmt::join(decisions, ","));
}

}  // namespace dynamo::openai
