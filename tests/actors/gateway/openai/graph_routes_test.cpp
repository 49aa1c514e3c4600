#include <cstdlib>

#include "actors/gateway/openai/graph_json.hpp"
#include "actors/gateway/openai/routes.hpp"
#include "actors/gateway/openai/served_api.hpp"

namespace dynamo::test {
namespace {

std::string patch_text(std::string_view node, std::string_view body, std::string_view headers = "") {
  return "PATCH" + post_text(fmt::format("/v1/graph/nodes/{}", node), body, headers).substr(4);
}

void add_health(pb::Topology& topology, std::uint64_t restarts, bool crash_loop, const std::string& failure) {
  auto& health = *topology.add_health();
  health.set_node("decode");
  health.set_restarts(restarts);
  health.set_crash_loop(crash_loop);
  health.set_last_failure(failure);
}

}  // namespace

TEST_CASE("the graph is described node by node") {
  pb::Topology topology;
  auto& worker = *topology.add_replicas() = replica_of(4, "decode", pb::DECODE);
  worker.set_pid(50);
  worker.set_host("10.0.0.2");
  worker.mutable_load()->set_active_requests(1);
  worker.mutable_load()->set_used_blocks(2);
  worker.mutable_load()->set_cached_blocks(3);
  worker.mutable_load()->set_total_blocks(9);
  worker.mutable_load()->set_pinned_blocks(7);
  worker.set_weights(pb::Replica::FROM_PEER);
  auto& disk = *worker.mutable_load()->add_tiers();
  disk.set_tier(pb::DISK);
  disk.set_stored_blocks(1);
  disk.set_total_blocks(2);
  disk.set_written_blocks(3);
  disk.set_restored_blocks(4);
  disk.set_failures(5);
  auto& removed = *topology.add_replicas() = replica_of(6, "old", pb::PREFILL);
  removed.set_state(pb::Replica::DRAINING);
  removed.set_model("key of another");
  *topology.add_expected() = replica_of(4, "decode", pb::DECODE);
  *topology.add_expected() = replica_of(0, "decode", pb::DECODE);
  *topology.add_expected() = replica_of(5, "router", pb::ROUTER);
  add_health(topology, 4, true, "bad \"\xff\"");
  add_health(topology, 1, false, "once");

  const replica_counts wanted{{"gateway", 1}, {"router", 1}, {"decode", 2}};
  auto described = json::parse(openai::describe_graph(one_model_graph(), topology, wanted));
  const auto take_tiers = [&](int node) {
    return std::exchange(described["nodes"][node]["replicas"][0]["kv"]["tiers"], {});
  };
  const auto none = json::parse(
      R"({"stored_blocks": 0, "total_blocks": 0, "written_blocks": 0, "restored_blocks": 0, "failures": 0})");
  json tiers{{"host", none}, {"disk", none}, {"object", none}, {"peer", none}};
  CHECK(take_tiers(3) == tiers);
  tiers["disk"] = json::parse(
      R"({"stored_blocks": 1, "total_blocks": 2, "written_blocks": 3, "restored_blocks": 4, "failures": 5})");
  CHECK(take_tiers(2) == tiers);
  CHECK(described == json::parse(R"({"nodes": [
    {"name": "gateway", "kind": "gateway", "wanted": 1, "restarts": 0, "crash_loop": false, "last_failure": null,
     "replicas": []},
    {"name": "router", "kind": "router", "wanted": 1, "restarts": 0, "crash_loop": false, "last_failure": null,
     "replicas": [
      {"id": 5, "pid": 0, "rank_pids": [], "state": "starting", "active_requests": 0,
       "kv": {"used_blocks": 0, "cached_blocks": 0, "total_blocks": 0}}]},
    {"name": "decode", "kind": "decode", "model": "org/tiny", "wanted": 2, "restarts": 5, "crash_loop": true,
     "last_failure": "bad \"\ufffd\"", "replicas": [
      {"id": 4, "host": "10.0.0.2", "pid": 50, "rank_pids": [50], "state": "ready", "weights": "peer",
       "active_requests": 1,
       "kv": {"used_blocks": 2, "cached_blocks": 3, "total_blocks": 9, "pinned_blocks": 7, "tiers": null}}]},
    {"name": "old", "kind": "prefill", "model": null, "wanted": 0, "restarts": 0, "crash_loop": false,
     "last_failure": null, "replicas": [
      {"id": 6, "pid": 0, "rank_pids": [], "state": "draining", "weights": null, "active_requests": 0,
       "kv": {"used_blocks": 0, "cached_blocks": 0, "total_blocks": 0, "pinned_blocks": 0, "tiers": null}}]}],
    "edges": [{"from": "gateway", "to": "router"}, {"from": "router", "to": "decode"}]})"));
}

TEST_CASE("PATCH hands a number of replicas to the scaler, and nothing else") {
  std::vector<std::string> asked;
  absl::Status answer;
  const served api{gateway_settings(), [&](const std::string& node, std::uint32_t replicas) {
                     asked.push_back(fmt::format("{}={}", node, replicas));
                     return answer;
                   }};
  const auto* three = R"({"replicas":3})";
  const auto reply = api.ask(patch_text("decode", three));
  CHECK(reply.status == 200);
  CHECK(json::parse(reply.body) == json::parse(api.ask(get_text("/v1/graph")).body).at("nodes")[2]);

  for (const auto* body : {"{}", R"({"replicas":-1})", R"({"replicas":1.5})", R"({"replicas":"2"})",
                           R"({"replicas":4294967297})", R"({"replicas":null})"})
    CHECK(error_of(api.ask(patch_text("decode", body)), 400).at("param") == "replicas");
  CHECK(says(error_of(api.ask(patch_text("decode", R"({"replicas":1,"port":2})")), 400), "'port'"));
  error_of(api.ask(patch_text("decode", "")), 400);
  for (const auto* node : {"", "other", "decode/", "%ff"})
    CHECK(error_of(api.ask(patch_text(node, three)), 404).at("code") == "node_not_found");

  // What a web page can send: a form, a question before a PATCH, and a PATCH to its own name.
  error_of(api.ask(post_text("/v1/graph/nodes/decode", three, "X-HTTP-Method-Override: PATCH\r\n")), 405);
  const auto preflight = api.ask("OPTIONS /v1/graph/nodes/decode HTTP/1.1\r\nOrigin: http://page.test\r\n\r\n");
  CHECK((preflight.status == 405 && !contains(preflight.head, "Access-Control")));
  CHECK(says(error_of(api.ask(patch_text("decode", three, "Origin: http://page.test\r\n")), 403), "Origin"));
  CHECK(asked == std::vector<std::string>{"decode=3"});

  using enum absl::StatusCode;
  for (const auto& [code, status] : {std::pair{kInvalidArgument, 400}, {kNotFound, 404}, {kFailedPrecondition, 409}}) {
    answer = {code, "no"};
    CHECK(error_of(api.ask(patch_text("router", three)), status).at("message") == "no");
  }
}

TEST_CASE("beyond loopback the graph routes need the admin key") {
  scripted_dispatcher graph;
  int scalings = 0;
  openai::routes api{false,
                     [&](const std::string&, std::uint32_t) {
                       ++scalings;
                       return absl::OkStatus();
                     },
                     [] { return replica_counts{}; }};
  api.attach(frontends_of(one_model_graph(), graph));
  const auto answer = [&](const std::string& method, const std::string& path, const std::string& authorization) {
    const auto client = std::make_shared<http::responder>([] {});
    api.handle({method, path, {{"authorization", authorization}}, R"({"replicas":2})"}, client);
    return *client->take().head;
  };
  for (const auto& [method, path] : {std::pair{"GET", "/v1/graph"}, {"PATCH", "/v1/graph/nodes/decode"}}) {
    CHECK(answer(method, path, "Bearer ").status == 403);
    CHECK(contains(answer(method, path, "").body, "DYNAMO_TEST_ADMIN_KEY"));
    ::setenv("DYNAMO_TEST_ADMIN_KEY", "key", 1);
    for (const auto* wrong : {"", "key", "Bearer ", "Bearer ke", "Bearer keykey", "Bearer kex"})
      CHECK(answer(method, path, wrong).status == 401);
    CHECK(answer(method, path, "bearer key").status == 200);
    ::unsetenv("DYNAMO_TEST_ADMIN_KEY");
  }
  CHECK(scalings == 1);
  CHECK(answer("GET", "/v1/models", "").status == 200);
  CHECK(answer("GET", "/metrics", "").status == 200);
}

}  // namespace dynamo::test
