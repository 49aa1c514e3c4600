#include "actors/gateway/openai/nvext_reply.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "actors/gateway/openai/wire.hpp"

namespace dynamo::openai {
namespace {

std::string number(double value) {
  return std::isfinite(value) ? fmt::to_string(value) : "null";
}

std::string describe_workers(const pb::Prefill& prefill) {
  return fmt::format(
      R"("worker_id":{{"prefill_worker_id":{},"prefill_dp_rank":0,"decode_worker_id":{},"decode_dp_rank":0}})",
      prefill.prefill_worker(), prefill.decode_worker());
}

std::string describe_encoding(const pb::Encoding& encoding) {
  return fmt::format(R"(,"encoding":{{"encoded_images":{},"cached_images":{},"skipped_images":{},)"
                     R"("wait_time_ms":{},"encoder_ids":[{}]}})",
                     encoding.encoded_images(), encoding.cached_images(), encoding.skipped_images(),
                     number(encoding.ms()), fmt::join(encoding.encoders(), ","));
}

std::string describe_timing(const pb::Prefill& prefill, const request_times& times) {
  return fmt::format(R"("timing":{{"request_received_ms":{},"prefill_wait_time_ms":{},"prefill_time_ms":{},)"
                     R"("ttft_ms":{},"total_time_ms":{},"kv_hit_rate":{},"router_queue_depth":{},)"
                     R"("kv_transfer_estimated_latency_ms":{},"kv_transferred_blocks":{}{}}})",
                     times.received_ms, number(prefill.wait_ms()), number(prefill.compute_ms()), times.first_token_ms,
                     times.total_ms, prefill.cached_tokens() / std::max<double>(prefill.prompt_tokens(), 1),
                     prefill.routing().queue_depth(), number(prefill.transfer_ms()), prefill.transferred_blocks(),
                     prefill.has_encoding() ? describe_encoding(prefill.encoding()) : "");
}

std::string_view task_name(pb::Candidate::Task task) {
  if (task == pb::Candidate::AGGREGATED)
    return "aggregated";
  return task == pb::Candidate::PREFILL ? "prefill" : "decode";
}

std::string describe_cache(const pb::Prefill& prefill) {
  const auto& from = prefill.restored();
  const auto restored = from.host_tokens() + from.disk_tokens() + from.object_tokens() + from.peer_tokens();
  return fmt::format(R"("cache":{{"device_tokens":{},"host_tokens":{},"disk_tokens":{},"object_tokens":{},)"
                     R"("peer_tokens":{},"restore_ms":{}}})",
                     prefill.cached_tokens() - std::min(restored, prefill.cached_tokens()), from.host_tokens(),
                     from.disk_tokens(), from.object_tokens(), from.peer_tokens(), number(from.ms()));
}

std::string describe_pin(const pb::Pin& pin) {
  return fmt::format(R"("cache_control":{{"type":"ephemeral","ttl_seconds":{},"pinned_tokens":{}{}}})",
                     static_cast<double>(pin.ttl_ms()) / 1000, pin.tokens(),
                     pin.over_quota() ? R"(,"limited_by":"pin_quota")" : "");
}

}  // namespace

std::string describe_routing(const pb::Routing& routing) {
  std::vector<std::string> candidates;
  for (const auto& each : routing.candidates())
    candidates.push_back(fmt::format(R"({{"worker_id":{},"task":"{}","overlap_blocks":{},"host_blocks":{},)"
                                     R"("disk_blocks":{},"peer_blocks":{},"cost":{},"full":{},"chosen":{}}})",
                                     each.worker(), task_name(each.task()), each.overlap_blocks(), each.host_blocks(),
                                     each.disk_blocks(), each.peer_blocks(), number(each.cost()), each.full(),
                                     each.chosen()));
  std::string predictions;
  if (routing.has_disaggregated_seconds())
    predictions += R"("disaggregated_seconds":)" + number(routing.disaggregated_seconds()) + ',';
  if (routing.has_aggregated_seconds())
    predictions += R"("aggregated_seconds":)" + number(routing.aggregated_seconds()) + ',';
  return fmt::format(
      R"({{"policy":{},"router_id":{},"prompt_blocks":{},"overlap_blocks":{},"queue_time_ms":{},{}"candidates":[{}]}})",
      quote(routing.policy()), routing.router(), routing.prompt_blocks(), routing.overlap_blocks(),
      number(routing.queue_ms()), predictions, fmt::join(candidates, ","));
}

void append_nvext(std::string& out, const extra_fields& wanted, const pb::Prefill& prefill,
                  const request_times& times) {
  std::vector<std::string> members;
  if (wanted.worker_id)
    members.push_back(describe_workers(prefill));
  if (wanted.timing)
    members.push_back(describe_timing(prefill, times));
  if (wanted.routing && prefill.has_routing())
    members.push_back(R"("routing":)" + describe_routing(prefill.routing()));
  if (wanted.cache)
    members.push_back(describe_cache(prefill));
  if (wanted.cache_control)
    members.push_back(describe_pin(prefill.pin()));
  if (!members.empty())
    out += fmt::format(R"(,"nvext":{{{}}})", fmt::join(members, ","));
}

}  // namespace dynamo::openai
