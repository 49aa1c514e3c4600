#include "actors/gateway/metrics/gateway_meters.hpp"
#include "actors/gateway/openai/served_api.hpp"

namespace dynamo::test {
namespace {

/// The sum of the series called `name` whose labels hold all of `parts`, or -1 if there are none.
double series(const served& api, const std::string& name, std::initializer_list<std::string_view> parts = {}) {
  std::optional<double> sum;
  const auto text = api.frontends->scrape();
  for (const std::string& line : std::vector<std::string>{absl::StrSplit(text, '\n')})
    if (line.substr(0, line.find_first_of("{ ")) == name &&
        std::ranges::all_of(parts, [&](auto part) { return contains(line, part); }))
      sum = sum.value_or(0) + std::stod(line.substr(line.rfind(' ')));
  return sum.value_or(-1);
}

double metric(const served& api, const std::string& name, std::initializer_list<std::string_view> parts = {}) {
  return series(api, "dynamo_" + name, parts);
}

pb::SequenceUpdate first_token(replica_id worker) {
  auto update = tokens_of("a");
  auto& prefill = *update.mutable_prefill();
  prefill.set_prompt_tokens(40);
  prefill.set_cached_tokens(16);
  prefill.set_prefill_worker(worker);
  prefill.set_decode_worker(worker);
  auto& routing = *prefill.mutable_routing();
  routing.set_router(3);
  routing.set_prompt_blocks(2);
  routing.set_overlap_blocks(1);
  routing.set_hashing_ms(1);
  routing.set_matching_ms(2);
  routing.set_choosing_ms(4);
  return update;
}

}  // namespace

TEST_CASE("a request is counted from its arrival to its end, and logged once") {
  served api;
  auto client = api.begin(R"("stream":true,"stop":".","messages":[{"role":"user","content":"secret"}])");
  pb::SequenceUpdate failed_over;
  failed_over.set_failovers(1);
  api.graph.send(0, failed_over);
  CHECK(metric(api, "frontend_queued_requests") == 1);
  api.graph.send(0, first_token(7));
  CHECK(metric(api, "frontend_queued_requests") == 0);
  CHECK(metric(api, "frontend_active_requests") == 1);
  auto resumed = first_token(8);
  resumed.set_failovers(2);
  resumed.set_moves(3);
  api.graph.send(0, resumed);
  api.graph.send(0, tokens_of("b.uncounted"));
  client.read_reply();

  CHECK(metric(api, "frontend_requests_total") == 1);
  CHECK(
      metric(
          api, "frontend_requests_total",
          {R"({model="org/tiny",endpoint="chat_completions",request_type="stream",status="success",error_type=""})"}) ==
      1);
  for (const auto& [name, value] : {std::pair{"active_requests", 0},
                                    {"output_tokens_total", 4},
                                    {"time_to_first_token_seconds_count", 1},
                                    {"inter_token_latency_seconds_count", 3},
                                    {"request_duration_seconds_count", 1},
                                    {"input_sequence_tokens_sum", 40},
                                    {"cached_tokens_sum", 16},
                                    {"output_sequence_tokens_sum", 4},
                                    {"disconnected_clients", 0}})
    CHECK(metric(api, std::string{"frontend_"} + name) == value);
  CHECK(metric(api, "frontend_model_migration_total", {"new_request"}) == 1);
  CHECK(metric(api, "frontend_model_migration_total", {"ongoing_request"}) == 2);
  CHECK(metric(api, "frontend_model_migration_total", {"drain"}) == 3);

  CHECK(api.log.lines().size() == 1);
  auto fields = api.last_logged();
  CHECK(fields.at("ttft_ms") <= fields.at("total_ms"));
  for (const auto* varying : {"request_id", "ttft_ms", "total_ms"})
    CHECK(fields.erase(varying) == 1);
  CHECK(fields == json::parse(R"({"model": "org/tiny", "endpoint": "chat_completions", "status": "success",
    "prompt_tokens": 40, "cached_tokens": 16, "completion_tokens": 4, "prefill_worker": 8, "decode_worker": 8,
    "failovers": 3, "moves": 3})"));
}

TEST_CASE("every way to fail is counted by its cause, and no text of a client's becomes a label or a log line") {
  served api;
  auto leaving = api.begin(R"("n":2)");
  api.graph.sequence(1);
  leaving.close();
  CHECK(api.graph.gets_cancelled(1));
  api.graph.answer_with({tokens_of("a"), failure_of(absl::StatusCode::kUnavailable, "the worker died")});
  api.stream();
  CHECK(api.last_logged().at("reason") == "the worker died");
  api.graph.answer_with({failure_of(absl::StatusCode::kPermissionDenied, "secret")});
  api.ask(request_text(chat_path));
  for (const auto* fields :
       {R"("model":"secret")", R"("top_p":"secret")", R"("messages":[{"role":"secret"}])", "secret"})
    api.ask(request_text(chat_path, fields));
  api.graph.refuse_with(absl::ResourceExhaustedError("full"));
  api.ask(request_text(completions_path));

  CHECK(metric(api, "frontend_requests_total", {R"(status="error")"}) == 8);
  CHECK(metric(api, "frontend_requests_total", {"success"}) == -1);
  CHECK(metric(api, "frontend_requests_total", {"org/tiny", "validation"}) == 3);
  CHECK(metric(api, "frontend_requests_total", {"org/tiny", "unavailable"}) == 1);
  CHECK(metric(api, "frontend_requests_total", {"unknown_model", "not_found"}) == 1);
  CHECK(metric(api, "frontend_model_rejection_total", {R"(endpoint="completions")"}) == 1);
  CHECK(metric(api, "frontend_model_cancellation_total", {"unary"}) == 1);
  CHECK(metric(api, "frontend_disconnected_clients") == 1);
  CHECK(metric(api, "frontend_active_requests") == 0);
  CHECK(metric(api, "frontend_queued_requests") == 0);
  CHECK_FALSE(contains(api.ask(get_text("/metrics")).body, "secret"));
  CHECK(api.log.lines().size() == 8);
  for (const auto& line : api.log.lines())
    CHECK_FALSE(contains(line, "secret"));
}

TEST_CASE("an embedded request is counted, and not logged by default") {
  served api;
  api.say("ab");
  must(api.frontends->all()[0]->submit({.input = std::vector<raw_prompt>{"hi"}}, [](const text_event&) {}));
  CHECK(metric(api, "frontend_requests_total", {"embedded", "success"}) == 1);
  CHECK(api.log.lines().empty());
}

TEST_CASE("series last as long as their replica or their model") {
  served api;
  auto& members = api.graph.replicas;
  (*members.add_replicas() = replica_of(3, "router", pb::ROUTER)).mutable_load()->set_queued_requests(6);
  auto& load = *(*members.add_replicas() = replica_of(7, "decode", pb::DECODE)).mutable_load();
  load.set_used_blocks(2);
  load.set_total_blocks(8);
  load.set_finished_requests(5);
  *members.add_expected() = replica_of(0, "decode", pb::DECODE);
  members.add_health()->set_node("decode");
  members.mutable_health(0)->set_restarts(9);
  members.mutable_health(0)->set_crash_loop(true);
  CHECK(metric(api, "frontend_worker_last_time_to_first_token_seconds") == -1);
  api.graph.answer_with({first_token(7), tokens_of("b", pb::LENGTH)});
  api.reply();

  CHECK(metric(api, "component_gpu_cache_usage_percent", {"backend", "org/tiny", R"(worker_id="7")"}) == 0.25);
  CHECK(metric(api, "component_request_duration_seconds_bucket", {"+Inf"}) == 5);
  CHECK(metric(api, "frontend_model_total_kv_blocks") == 8);
  CHECK(metric(api, "frontend_worker_last_time_to_first_token_seconds") >= 0);
  CHECK(metric(api, "frontend_worker_last_inter_token_latency_seconds") >= 0);
  CHECK(metric(api, "frontend_router_queue_pending_requests") == 6);
  CHECK(metric(api, "router_overhead_total_ms_sum", {R"(router_id="3")"}) == 7);
  CHECK(metric(api, "component_router_kv_hit_rate_sum") == 0.5);
  CHECK(metric(api, "graph_replicas", {"decode", "ready"}) == 1);
  CHECK(metric(api, "graph_replicas", {"decode", "waiting"}) == 1);
  CHECK(metric(api, "graph_restarts_total") == 9);
  CHECK(metric(api, "graph_crash_loop") == 1);

  members.Clear();
  auto spec = one_model_graph();
  add_model(spec, "second", "decode2");
  api.reload(spec);
  api.reply(R"("model":"second")");
  CHECK(metric(api, "frontend_requests_total") == 2);
  api.reload(one_model_graph());
  CHECK(metric(api, "frontend_requests_total") == 1);
  for (const auto* gone : {R"(model="second")", "decode2", "worker_id", "router_id"})
    CHECK_FALSE(contains(api.frontends->scrape(), gone));
}

TEST_CASE("each tier of a worker has its series, under Dynamo's names too") {
  served api;
  auto& worker = *api.graph.replicas.add_replicas() = replica_of(7, "decode", pb::DECODE);
  worker.set_block_bytes(1000);
  worker.mutable_kv_format()->set_block_size(16);
  worker.mutable_load()->set_pinned_blocks(3);
  worker.mutable_load()->set_pin_quota_blocks(9);
  CHECK_FALSE(contains(api.frontends->scrape(), "kvbm_"));
  for (const auto tier : {pb::HOST, pb::DISK, pb::OBJECT, pb::PEER}) {
    const std::uint64_t scale = tier;
    auto& load = *worker.mutable_load()->add_tiers();
    load.set_tier(tier);
    load.set_total_blocks(tier <= pb::DISK ? 50 * scale : 0);
    load.set_stored_blocks(tier <= pb::DISK ? 20 * scale : 0);
    load.set_written_blocks(30 * scale);
    load.set_sought_blocks(40);
    load.set_restored_blocks(10 * scale);
    load.set_failures(scale);
    load.set_restore_seconds(1.5);
  }
  for (const auto& [name, value] : {std::pair{"capacity_blocks", 100.0},
                                    {"capacity_bytes", 100'000},
                                    {"stored_blocks", 40},
                                    {"stored_bytes", 40'000},
                                    {"written_blocks_total", 60},
                                    {"sought_blocks_total", 40},
                                    {"restored_blocks_total", 20},
                                    {"failures_total", 2},
                                    {"restore_seconds_total", 1.5}})
    CHECK(metric(api, std::string{"kv_tier_"} + name,
                 {R"({worker_id="7",node="decode",model="org/tiny",tier="disk"})"}) == value);
  CHECK(metric(api, "kv_tier_capacity_blocks", {"object"}) == -1);
  CHECK(metric(api, "kv_tier_restored_blocks_total", {"peer"}) == 40);
  CHECK(metric(api, "kv_pinned_blocks") == 3);
  CHECK(metric(api, "kv_pin_quota_blocks") == 9);
  for (const auto& [name, value] : {std::pair{"matched_tokens", 60.0 * 16},
                                    {"offload_blocks_d2h", 30},
                                    {"offload_blocks_h2d", 60},
                                    {"onboard_blocks_h2d", 10},
                                    {"onboard_blocks_d2d", 20},
                                    {"host_cache_hit_rate", 0.25},
                                    {"disk_cache_hit_rate", 0.5}})
    CHECK(series(api, std::string{"kvbm_"} + name) == value);
}

TEST_CASE("the meters of replicas that have left are freed without a scrape") {
  scripted_dispatcher graph;
  *graph.replicas.add_replicas() = replica_of(1, "decode", pb::DECODE);
  metrics::gateway_meters meters{graph};
  std::vector<std::weak_ptr<metrics::worker_meters>> all;
  for (replica_id id = 1; id <= 100; ++id)
    all.push_back(meters.worker(id));
  CHECK_FALSE(all.front().expired());
  CHECK(std::ranges::count_if(all, [](const auto& each) { return !each.expired(); }) <= 3);
}

}  // namespace dynamo::test
