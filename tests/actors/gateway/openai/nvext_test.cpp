#include <cmath>

#include "actors/gateway/openai/served_api.hpp"

namespace dynamo::test {
namespace {

std::string with_nvext(std::string_view nvext, std::string_view headers) {
  return request_text(chat_path, fmt::format(R"("nvext":{{{}}})", nvext), headers);
}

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
      "queue_time_ms": 0, "aggregated_seconds": 0.25, "candidates": [
      {"worker_id": 7, "task": "aggregated", "overlap_blocks": 2, "cost": 0.25, "full": false, "chosen": true},
      {"worker_id": 8, "task": "prefill", "overlap_blocks": 0, "cost": null, "full": true, "chosen": false}]})"));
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

}  // namespace dynamo::test
