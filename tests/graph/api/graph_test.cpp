#include "graph/api/access.hpp"
#include "graph/api/kinds.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

absl::Status graph_error(const std::function<void()>& action) {
  try {
    action();
    return absl::OkStatus();
  } catch (const error& failure) {
    CHECK(failure.kind() == error_kind::bad_graph);
    return absl::InvalidArgumentError(failure.what());
  }
}

absl::Status problem_of(const graph& description) {
  return graph_error([&] { description.check(); });
}

graph three_nodes() {
  return graph{}.node("gateway", "gateway").node("router", "router").node("decode", "decode", {{"engine", "echo"}});
}

stage pass_all(const settings& /*keys*/) {
  return [](stage_request&) { return std::nullopt; };
}

}  // namespace

TEST_CASE("a built graph equals the file that says the same") {
  const auto built =
      graph{}
          .model("HuggingFaceTB/SmolLM2-135M-Instruct")
          .edge("gateway -> router")
          .node("gateway", "gateway")
          .node("router", "router")
          .node("prefill", "prefill", {{"placement", "process"}})
          .node("decode", "decode", {{"placement", "process"}, {"replicas", "9"}, {"kv_cache", "512MiB"}})
          .edge("router -> prefill -> decode")
          .set("decode", "replicas", "2");
  const auto loaded = graph::load(source_path("configs/disaggregated.yaml"));
  CHECK(api_access::spec(built).SerializeAsString() == api_access::spec(loaded).SerializeAsString());
}

TEST_CASE("copies of a graph are independent, and a model replaces those of the nodes") {
  const auto first = three_nodes().edge("gateway -> router -> decode").set("decode", "model", "a");
  graph second;
  second = first;
  second.model("b");
  CHECK(api_access::spec(first).models(0).source() == "a");
  CHECK(api_access::spec(second).models(0).source() == "b");
}

TEST_CASE("an error names the builder call") {
  CHECK(fails_with(problem_of(graph{}), "graph: the graph needs a node of kind gateway"));
  CHECK(fails_with(problem_of(three_nodes().node("router", "decode")), "node('router'): duplicate node"));
  CHECK(fails_with(problem_of(three_nodes().edge("gateway -> ruoter")), "edge('gateway -> ruoter'): unknown node"));
  CHECK(
      fails_with(problem_of(three_nodes().set("decode", "replicas", "x")), "set('decode', 'replicas'): replicas must"));
  CHECK(fails_with(graph_error([] { three_nodes().set("decod", "replicas", "2"); }), "did you mean 'decode'?"));
  CHECK(fails_with(graph_error([] { graph::parse("version: 1\nnode:"); }), "<yaml>:2: unknown key 'node'"));
  CHECK(fails_with(graph_error([] { graph::load("/no/such.yaml"); }), "cannot read /no/such.yaml"));
}

TEST_CASE("graphs can name a registered kind") {
  register_kind("filter", {"words", "port"}, pass_all);
  CHECK(find_kind("filter")->keys.size() == 2);
  CHECK_FALSE(find_kind("decode"));

  const auto unjoined = three_nodes().node("a", "filter", {{"port", "left"}, {"replicas", "2"}}).node("b", "filter");
  const auto chained = graph{unjoined}.edge("gateway -> a -> b -> router -> decode");
  const auto node = api_access::spec(chained).nodes(3);
  CHECK(node.role() == pb::STAGE);
  CHECK(node.kind() == "filter");
  CHECK(node.replicas() == 2);
  CHECK(node.stage().size() == 1);
  CHECK(node.stage().at("port") == "left");

  CHECK(fails_with(problem_of(graph{chained}.set("a", "wrods", "x")), "did you mean 'words'?"));
  CHECK(fails_with(problem_of(graph{chained}.set("a", "kind", "fitler")), "did you mean 'filter'?"));
  CHECK(fails_with(problem_of(graph{chained}.edge("gateway -> router")), "could avoid the stage 'a'"));
  CHECK(fails_with(problem_of(graph{chained}.edge("b -> a")), "cycle: a -> b -> a"));
  CHECK(fails_with(problem_of(graph{unjoined}.edge("gateway -> a -> router -> b -> decode")),
                   "router -> b is not allowed"));
  CHECK(fails_with(graph_error([] { register_kind("filter", {}, pass_all); }), "registered already"));
}

TEST_CASE("a stage has timeouts, unless its kind takes their names for itself") {
  register_kind("plain", {}, pass_all);
  register_kind("timed", {"start_timeout", "stage_timeout"}, pass_all);
  const auto stage_of = [](const std::string& kind) {
    const auto staged = three_nodes().node("a", kind, {{"start_timeout", "2s"}, {"stage_timeout", "10ms"}});
    return api_access::spec(graph{staged}.edge("gateway -> a -> router -> decode")).nodes(3);
  };
  CHECK(stage_of("plain").start_timeout_ms() == 2000);
  CHECK(stage_of("plain").stage_timeout_ms() == 10);
  const auto timed = stage_of("timed");
  CHECK(timed.start_timeout_ms() == 1'800'000);
  CHECK(timed.stage_timeout_ms() == 600'000);
  CHECK(timed.stage().at("stage_timeout") == "10ms");
}

TEST_CASE("a kind may take the names of the keys of workers") {
  register_kind("cached", {"disk_cache", "eviction", "snapshot"}, pass_all);
  const auto staged = three_nodes().node("a", "cached", {{"disk_cache", "big"}, {"eviction", "x"}, {"snapshot", "y"}});
  const auto node = api_access::spec(graph{staged}.edge("gateway -> a -> router -> decode")).nodes(3);
  CHECK(node.stage().size() == 3);
  CHECK(node.stage().at("disk_cache") == "big");
}

TEST_CASE("a stage keeps its snapshots as the gateway does") {
  register_kind("rewriter", {}, pass_all);
  graph staged = three_nodes().node("a", "rewriter").edge("gateway -> a -> router -> decode");
  CHECK(api_access::spec(staged).nodes(3).snapshot());
  staged.set("gateway", "snapshot", "false").set("gateway", "snapshot_dir", "/somewhere");
  CHECK_FALSE(api_access::spec(staged).nodes(3).snapshot());
  CHECK(api_access::spec(staged).nodes(3).snapshot_dir() == "/somewhere");
}

TEST_CASE("a kind cannot take a name or a key that has a meaning") {
  CHECK(fails_with(graph_error([] { register_kind("router", {}, pass_all); }), "built-in kind"));
  CHECK(fails_with(graph_error([] { register_kind("planner", {}, pass_all); }), "built-in kind"));
  CHECK(fails_with(graph_error([] { register_kind("a b", {}, pass_all); }), "must start with a letter"));
  CHECK(fails_with(graph_error([] { register_kind("mine", {"replicas"}, pass_all); }), "every node has the key"));
  CHECK(fails_with(graph_error([] { register_kind("mine", {"a", "a"}, pass_all); }), "listed twice"));
  CHECK(fails_with(graph_error([] { register_kind("mine", {}, nullptr); }), "is empty"));
  CHECK_FALSE(find_kind("mine"));
}

}  // namespace dynamo::test
