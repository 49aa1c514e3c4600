#include <cmath>

#include "actors/gateway/openai/served_api.hpp"

namespace dynamo::test {
namespace {

std::string with_nvext(std::string_view nvext, std::string_view headers) {
  return request_text(chat_path, fmt::format(R"("nvext":{{{}}})", nvext), headers);
}

/// Of the sequence that a request gives.
pb::Hints hints_of(served& api, std::string_view nvext, std::string_view headers = "") {
  const auto reply = api.ask(with_nvext(nvext, headers));
  REQUIRE_MESSAGE(reply.status == 200, reply.body);
  return api.graph.last_sequence().hints();
}

pb::SequenceUpdate granting(std::uint32_t tokens, bool over_quota, pb::Finish finish = pb::LENGTH) {
  auto update = tokens_of("a", finish);
  auto& pin = *update.mutable_prefill()->mutable_pin();
  pin.set_tokens(tokens);
  pin.set_ttl_ms(300'000);
  pin.set_over_quota(over_quota);
  return update;
}

constexpr const char* wants_pin = R"("nvext":{"cache_control":{"type":"ephemeral"}})";

}  // namespace

TEST_CASE("fields and headers pin workers, and a header wins") {
  served api;
  api.say("a");
  using workers = std::vector<replica_id>;
  const auto pins = [&](std::string_view nvext, std::string_view headers = "") {
    const auto reply = api.ask(with_nvext(nvext, headers));
    REQUIRE_MESSAGE(reply.status == 200, reply.body);
    return workers{api.graph.last_sequence().pinned_prefill_worker(), api.graph.last_sequence().pinned_decode_worker()};
  };
  CHECK(pins(R"("dp_rank":0,"prefill_dp_rank":0,"decode_worker_id":null,"annotations":["other"])") == workers{0, 0});
  CHECK(pins(R"("prefill_worker_id":9007199254740991)") == workers{9007199254740991, 0});
  CHECK(pins(R"("decode_worker_id":2)") == workers{0, 2});
  CHECK(pins(R"("backend_instance_id":3)") == workers{3, 3});
  CHECK(pins(R"("backend_instance_id":3,"prefill_worker_id":1,"decode_worker_id":3)") == workers{1, 3});
  for (const std::string x : {"X-Dynamo-", "x-"}) {
    CHECK(pins(R"("backend_instance_id":3,"decode_worker_id":2)", x + "worker-instance-id: 5\r\n") == workers{5, 5});
    CHECK(pins(R"("prefill_worker_id":1)", x + "worker-instance-id: 5\r\n") == workers{1, 5});
    CHECK(pins(R"("prefill_worker_id":1,"decode_worker_id":2)", x + "prefill-instance-id: 4\r\n") == workers{4, 2});
    CHECK(pins(R"("dp_rank":1)", x + "dp-rank: 0\r\n") == workers{0, 0});
    CHECK(pins("", x + "prefill-dp-rank: 4294967295\r\n") == workers{0, 0});
  }
  CHECK(pins("", "x-worker-instance-id: 6\r\nx-dynamo-worker-instance-id: 5\r\n") == workers{5, 5});
}

TEST_CASE("a pin that cannot be honoured is refused by name") {
  served api;
  const auto blamed = [&](std::string_view nvext, std::string_view headers = "") {
    return error_of(api.ask(with_nvext(nvext, headers)), 400).at("param").get<std::string>();
  };
  for (const std::string field :
       {R"("prefill_worker_id":-1)", R"("decode_worker_id":"7")", R"("backend_instance_id":0)", R"("dp_rank":1)",
        R"("prefill_dp_rank":2)", R"("backend_instance_id":1,"decode_worker_id":2)",
        R"("annotations":["query_instance_id:"])"})
    CHECK(blamed(field) == "nvext." + field.substr(1, field.find('"', 1) - 1));
  for (const std::string header :
       {"x-worker-instance-id: 7a", "x-dynamo-prefill-instance-id: 99999999999999999999", "x-dynamo-dp-rank: 1",
        "x-data-parallel-rank: 1", "x-prefill-dp-rank: \xff", "x-dynamo-worker-instance-id: 0"})
    CHECK(blamed("", header + "\r\n") == header.substr(0, header.find(':')));
  CHECK(api.graph.submitted() == 0);
}

TEST_CASE("nvext explains the first attempt's routing, and names the last attempt's workers") {
  served api;
  auto first = tokens_of("a");
  first.mutable_prefill()->set_decode_worker(7);
  auto& routing = *first.mutable_prefill()->mutable_routing();
  routing.set_router(3);
  routing.set_policy("cost");
  routing.set_prompt_blocks(5);
  routing.set_queue_depth(4);
  routing.set_aggregated_seconds(0.25);
  auto& chosen = *routing.add_candidates();
  chosen.set_worker(7);
  chosen.set_overlap_blocks(2);
  chosen.set_host_blocks(3);
  chosen.set_disk_blocks(4);
  chosen.set_peer_blocks(5);
  chosen.set_cost(0.25);
  chosen.set_chosen(true);
  auto& full = *routing.add_candidates();
  full.set_worker(8);
  full.set_task(pb::Candidate::PREFILL);
  full.set_cost(INFINITY);
  full.set_full(true);
  auto resumed = tokens_of("b", pb::LENGTH);
  resumed.mutable_prefill()->set_decode_worker(9);
  resumed.mutable_prefill()->mutable_routing()->set_router(4);
  api.graph.answer_with({first, resumed});

  const auto* all = R"("nvext":{"extra_fields":["routing","timing","worker_id"]})";
  for (const auto& nvext : {api.stream(all).back().at("nvext"), api.reply(all).at("nvext")}) {
    CHECK(nvext.at("routing") == json::parse(R"({"policy": "cost", "router_id": 3, "prompt_blocks": 5,
      "overlap_blocks": 0, "queue_time_ms": 0, "aggregated_seconds": 0.25, "candidates": [
      {"worker_id": 7, "task": "aggregated", "overlap_blocks": 2, "host_blocks": 3, "disk_blocks": 4, "peer_blocks": 5,
       "cost": 0.25, "full": false, "chosen": true},
      {"worker_id": 8, "task": "prefill", "overlap_blocks": 0, "host_blocks": 0, "disk_blocks": 0, "peer_blocks": 0,
       "cost": null, "full": true, "chosen": false}]})"));
    CHECK(nvext.at("timing").at("router_queue_depth") == 4);
    CHECK(nvext.at("worker_id").at("decode_worker_id") == 9);
  }
  CHECK(api.graph.last_sequence().explain_routing());
  CHECK_FALSE(api.reply().contains("nvext"));
  CHECK_FALSE(api.graph.last_sequence().explain_routing());
}

TEST_CASE("nvext reports the workers and the timing, on the reply or the finishing chunk") {
  served api;
  auto first = tokens_of("a");
  auto& prefill = *first.mutable_prefill();
  prefill.set_prompt_tokens(8);
  prefill.set_cached_tokens(2);
  prefill.set_prefill_worker(9007199254740991);
  prefill.set_decode_worker(7);
  prefill.set_compute_ms(1.5);
  prefill.set_transferred_blocks(3);
  api.graph.answer_with({first, tokens_of("b", pb::LENGTH)});

  const auto* both = R"("nvext":{"extra_fields":["worker_id","timing"]})";
  const auto frames = api.stream(both);
  CHECK_FALSE(frames.front().contains("nvext"));
  for (const auto& nvext : {frames.back().at("nvext"), api.reply(both).at("nvext")}) {
    CHECK(nvext.at("worker_id").dump() ==
          R"({"prefill_worker_id":9007199254740991,"prefill_dp_rank":0,"decode_worker_id":7,"decode_dp_rank":0})");
    const auto& timing = nvext.at("timing");
    CHECK(timing.at("prefill_time_ms") == 1.5);
    CHECK(timing.at("kv_hit_rate") == 0.25);
    CHECK(timing.at("kv_transferred_blocks") == 3);
    CHECK(timing.at("ttft_ms") <= timing.at("total_time_ms"));
  }
  CHECK(api.reply(R"("nvext":{"extra_fields":["timing"]})").at("nvext").size() == 1);
  CHECK(api.reply(R"("nvext":{"extra_fields":["worker_id"]})").at("nvext").size() == 1);
}

TEST_CASE("agent hints reach the sequence, and a header wins") {
  served api;
  api.say("a");
  const auto hints = [&](std::string_view members, std::string_view headers = "") {
    const auto got = hints_of(api, fmt::format(R"("agent_hints":{{{}}})", members), headers);
    CHECK((!got.idle() && got.pin_ms() == 0));
    return fmt::format("{} {} {}", got.priority(), got.strict_priority(), got.expected_output());
  };
  CHECK(hints(R"("priority":null,"osl":null,"prefix_id":"x","idle":true,"iat":[])") == "0 0 0");
  CHECK(hints(R"("priority":-2147483648,"strict_priority":4294967295,"osl":16.0)") == "-2147483648 4294967295 16");
  CHECK(hints(R"("latency_sensitivity":-1.5)") == "-1.5 0 0");
  CHECK(hints(R"("latency_sensitivity":1.5,"priority":0)") == "0 0 0");
  CHECK(hints(R"("latency_sensitivity":1.5)", "X-Dynamo-Request-Priority: -3\r\n") == "-3 0 0");
  CHECK(hints(R"("priority":1,"strict_priority":2)", "x-dynamo-request-strict-priority: 0\r\n") == "1 0 0");
  CHECK(hints_of(api, R"("agent_hints":null)", "x-dynamo-request-priority: 4\r\n").priority() == 4);
}

TEST_CASE("a hint of the wrong type or range is refused by name") {
  served api;
  const auto blamed = [&](const std::string& nvext, const std::string& headers = "") {
    const auto error = error_of(api.ask(with_nvext(nvext, headers)), 400);
    auto param = error.at("param").get<std::string>();
    CHECK(says(error, param));
    return param;
  };
  for (const std::string field :
       {R"("priority":2147483648)", R"("priority":1.5)", R"("priority":"1")", R"("strict_priority":-1)",
        R"("strict_priority":4294967296)", R"("latency_sensitivity":"NaN")", R"("osl":-1)", R"("osl":true)",
        R"("speculative_prefill":1)"})
    CHECK(blamed(R"("agent_hints":{)" + field + "}") == "nvext.agent_hints." + field.substr(1, field.find(':') - 2));
  for (const std::string& header : std::vector<std::string>{
           "x-dynamo-request-priority: high", "x-dynamo-request-priority: -2147483649",
           "x-dynamo-request-strict-priority: -1", "x-tenant-id: \xff", "x-tenant-id: " + std::string(1025, 'x')})
    CHECK(blamed("", header + "\r\n") == header.substr(0, header.find(':')));
  for (const std::string ttl : {"0", "-1", "1.5", "1e30", "9223372036854776", "true", "[]", R"("")", R"("m")",
                                R"("0s")", R"("-5m")", R"("+5m")", R"("1.5h")", R"("5 m")", R"("5min")",
                                R"("5m\u0000")", R"("2562047788016h")", R"("99999999999999999999")"})
    CHECK(blamed(R"("cache_control":{"type":"ephemeral","ttl":)" + ttl + "}") == "nvext.cache_control.ttl");
  for (const std::string control : {"{}", R"({"type":"persistent"})", R"({"type":1,"ttl":"5m"})"})
    CHECK(blamed(R"("cache_control":)" + control) == "nvext.cache_control.type");
  CHECK(blamed(R"("cache_control":"5m")") == "nvext.cache_control");
  CHECK(blamed(R"("agent_hints":[])") == "nvext.agent_hints");
  error_of(api.ask(with_nvext(R"("agent_hints":{"latency_sensitivity":1e999})", "")), 400);
  CHECK(api.graph.submitted() == 0);
}

TEST_CASE("every choice has the salt: the tenant's, or else nvext's, or else the body's") {
  served api;
  api.say("a");
  const auto salts = [&](const std::string& fields, std::string_view headers = "") {
    const auto first = api.graph.submitted();
    api.ask(request_text(completions_path, R"("n":2,"prompt":["a","b"],"cache_salt":"b")" + fields, headers));
    std::string all;
    for (auto i = first; i < api.graph.submitted(); ++i)
      all += api.graph.sequence(i).cache_salt();
    return all;
  };
  CHECK(salts("") == "bbbb");
  CHECK(salts(R"(,"nvext":{"cache_salt":"n"})") == "nnnn");
  CHECK(salts(R"(,"nvext":{"cache_salt":"n"})", "X-Tenant-Id: t\r\n") == "t\xffnt\xffnt\xffnt\xffn");
}

TEST_CASE("a pin's time is read, and lowered to the gateway's limit") {
  served api;
  api.say("a");
  for (const auto& [ttl, seconds] : {std::pair{"null", 300U},
                                     {"1", 1},
                                     {"90.0", 90},
                                     {R"("45")", 45},
                                     {R"("30s")", 30},
                                     {R"("7m")", 420},
                                     {R"("1h")", 3600},
                                     {R"("2562047788015h")", 3600}})
    CHECK(hints_of(api, fmt::format(R"("cache_control":{{"type":"ephemeral","ttl":{}}})", ttl)).pin_ms() ==
          seconds * 1000);
  CHECK(hints_of(api, R"("cache_control":null)").pin_ms() == 0);

  auto options = gateway_settings();
  options.set_max_pin_ttl_ms(0);
  api.reload(one_model_graph(options));
  CHECK(api.reply(wants_pin).at("nvext").dump() ==
        R"({"cache_control":{"type":"ephemeral","ttl_seconds":0,"pinned_tokens":0}})");
  CHECK(api.graph.last_sequence().hints().pin_ms() == 0);
}

TEST_CASE("a reply says what its last worker has pinned") {
  served api;
  api.graph.answer_with({granting(64, false, pb::UNFINISHED), granting(32, true)});
  for (const auto path : {chat_path, completions_path})
    for (const auto& reply : {api.stream(wants_pin, path).back(), api.reply(wants_pin, path)})
      CHECK(reply.at("nvext").dump() ==
            R"({"cache_control":{"type":"ephemeral","ttl_seconds":300,"pinned_tokens":32,"limited_by":"pin_quota"}})");
  CHECK_FALSE(api.reply().contains("nvext"));
}

TEST_CASE("a whole reply adds up the pins of its prompts") {
  served api;
  auto client = api.connect();
  client.send(request_text(completions_path, std::string{R"("n":2,"prompt":["a","b"],)"} + wants_pin));
  for (std::size_t choice = 0; choice < 4; ++choice)
    api.graph.send(choice, granting(choice < 2 ? 32 : 16, choice >= 2));
  const auto granted = json::parse(client.read_reply().body).at("nvext").at("cache_control");
  CHECK(granted.at("pinned_tokens") == 48);
  CHECK(granted.at("limited_by") == "pin_quota");
  CHECK(api.last_logged().at("pinned_tokens") == 48);
}

TEST_CASE("the reply and the log say where the cached tokens came from") {
  served api;
  auto only = tokens_of("a", pb::LENGTH);
  only.mutable_prefill()->set_cached_tokens(31);
  auto& restored = *only.mutable_prefill()->mutable_restored();
  restored.set_host_tokens(2);
  restored.set_disk_tokens(4);
  restored.set_object_tokens(8);
  restored.set_peer_tokens(16);
  restored.set_ms(1.5);
  api.graph.answer_with({only});
  auto expected = json::parse(R"({"device_tokens": 1, "host_tokens": 2, "disk_tokens": 4, "object_tokens": 8,
    "peer_tokens": 16, "restore_ms": 1.5})");
  const auto* wish = R"("n":2,"nvext":{"extra_fields":["cache"]})";
  for (const auto& reply : {api.stream(wish).back(), api.reply(wish)})
    CHECK(reply.at("nvext").at("cache") == expected);
  expected.erase("device_tokens");
  for (const auto& member : expected.items())
    CHECK(api.last_logged().at(member.key()) == member.value());
}

}  // namespace dynamo::test
