#include <absl/strings/str_join.h>

#include "dynamo/dynamo.hpp"
#include "sample.hpp"

namespace dynamo::test {
namespace {

/// Two decode nodes, `a` on line 6 and `b` on line 7. The keys start with a comma.
std::string two_workers(std::string_view model, std::string_view gateway, std::string_view a, std::string_view b) {
  return fmt::format(R"(version: 1
model: '{}'
nodes:
  gateway: {{ kind: gateway{} }}
  router: {{ kind: router }}
  a: {{ kind: decode{} }}
  b: {{ kind: decode{} }}
edges:
  - gateway -> router -> a
  - router -> b
)",
                     model, gateway, a, b);
}

/// "name=source:worker,worker" for each model.
std::string models_of(const std::string& yaml) {
  const auto spec = must(spec_of(yaml));
  CHECK(spec.nodes(0).gateway().served_name() == spec.models(0).name());
  std::vector<std::string> models;
  for (const auto& model : spec.models()) {
    std::vector<std::string> workers;
    for (const auto& node : spec.nodes()) {
      if (node.model() == model.key())
        workers.push_back(node.name());
    }
    models.push_back(fmt::format("{}={}:{}", model.name(), model.source(), absl::StrJoin(workers, ",")));
  }
  return absl::StrJoin(models, " ");
}

/// Two gateways, two routers, the stages `s` and `t`, and workers `a` and `b` of the models x and `b_model`.
std::string wide_graph(std::string_view b_model, std::string_view edges) {
  [[maybe_unused]] static const bool registered = [] {
    register_kind("sieve", {"drain_timeout"},
                  [](const settings&) -> stage { return [](stage_request&) { return std::nullopt; }; });
    return true;
  }();
  return fmt::format(R"(version: 1
nodes:
  g: {{ kind: gateway }}
  h: {{ kind: gateway, port: 8001 }}
  s: {{ kind: sieve, drain_timeout: never, heartbeat_timeout: 1s }}
  t: {{ kind: sieve, replicas: 0 }}
  q: {{ kind: router }}
  r: {{ kind: router }}
  a: {{ kind: decode, model: x }}
  b: {{ kind: decode, model: {} }}
edges: [q -> a, r -> b, {}]
)",
                     b_model, edges);
}

}  // namespace

TEST_CASE("each worker gets a model, and the first is the graph's") {
  CHECK(models_of(two_workers("x", "", "", "")) == "x=x:a,b");
  CHECK(models_of(two_workers("x", "", ", model: y", "")) == "x=x:b y=y:a");
  CHECK(models_of(two_workers("x", "", ", model: y", ", model: z")) == "y=y:a z=z:b");
  CHECK(models_of(two_workers("", ", model: x", "", "")) == "x=x:a,b");
  CHECK(models_of(two_workers("", "", "", ", model: x")) == "x=x:a,b");
  CHECK(models_of(two_workers("", "", ", engine: echo", ", model: x")) == "echo=:a x=x:b");
  CHECK(models_of(two_workers("", "", ", engine: sim", ", engine: echo")) == "sim=:a echo=:b");
}

TEST_CASE("the gateway names the first model, and a worker its own") {
  CHECK(models_of(two_workers("x", ", served_name: n", ", model: y", "")) == "n=x:b y=y:a");
  CHECK(models_of(two_workers("x", ", served_name: n", ", served_name: m", "")) == "n=x:b m=x:a");
  CHECK(models_of(two_workers("x", ", served_name: n", ", served_name: n", "")) == "n=x:a,b");
  CHECK(models_of(two_workers("", ", served_name: n", ", engine: sim", ", engine: echo")) == "n=:a echo=:b");
  CHECK(models_of(two_workers("", "", ", model: 'b@c', served_name: a", ", model: c, served_name: 'a@b'")) ==
        "a=b@c:a a@b=c:b");
  const auto spec =
      must(spec_of(two_workers("x", ", chat_template: '{{ 1 }}'", ", model: y, chat_template: '{{ 2 }}'", "")));
  CHECK(spec.models(0).chat_template() == "{{ 1 }}");
  CHECK(spec.models(1).chat_template() == "{{ 2 }}");
}

TEST_CASE("a model's key is the same wherever its folder is, and spellings of a folder are one model") {
  const auto yaml = two_workers("tiny", "", "", ", model: ./tiny/");
  const scratch_folder here;
  const scratch_folder there;
  here.write("tiny/config.json", "{}");
  there.write("tiny/config.json", "{}");
  const auto ours = must(spec_of(yaml, here.path()));
  const auto theirs = must(spec_of(yaml, there.path()));
  REQUIRE(ours.models_size() == 1);
  CHECK(ours.models(0).name() == "tiny");
  CHECK(ours.models(0).key() == theirs.models(0).key());
  CHECK(ours.models(0).source() != theirs.models(0).source());
}

TEST_CASE("a doubt about a model is an error") {
  check_errors({
      {two_workers("x", "", "", ", model: y, served_name: x"),
       "g:7: 'a' runs 'x' and 'b' runs 'y', but both are served as 'x'"},
      {two_workers("x", "", "", ", engine: sim"), "g:7: 'a' has engine native but 'b' has sim"},
      {two_workers("x", ", model: y", "", ""), "g:4: no worker runs the model 'y'"},
      {two_workers("", ", model: x", "", ", model: y"), "g:6: the node 'a' needs a model of its own"},
      {two_workers("", "", "", ", engine: echo, model: x"), "g:6: the node 'a' needs a model;"},
      {two_workers("x", "", ", model: ''", ""), "g:6: model has no value"},
      {two_workers("x", ", served_name: n", ", served_name: m", ", model: y"),
       "g:4: the served_name of 'gateway' differs from that of 'a' (g:6)"},
      {two_workers("x", ", chat_template: '{{ 1 }}'", "", ", chat_template: '{{ 2 }}'"),
       "g:7: the chat_template of 'b' differs from that of 'gateway' (g:4)"},
      {edited("kind: gateway }", "kind: gateway, served_name: m }",
              edited("port: 8001", "served_name: n", wide_graph("x", "g -> s -> q, h -> t -> r"))),
       "g:4: the served_name of 'h' differs from that of 'g' (g:3)"},
  });
}

TEST_CASE("paths may branch as long as no request can avoid a stage") {
  CHECK(spec_of(wide_graph("x", "g -> s -> t -> q, t -> r, h -> q, h -> r")).ok());
  CHECK(spec_of(wide_graph("y", "g -> s -> q, g -> t -> r, h -> r")).ok());
  check_errors({
      {wide_graph("x", "g -> s -> q, g -> t -> r, h -> r"),
       "g:11: a request for the model 'x' could avoid the stage 's'"},
      {wide_graph("y", "g -> s -> q, h -> t -> r, h -> r"),
       "the model 'y' could avoid the stage 't'; every way from 'h'"},
      {wide_graph("x", "g -> s -> t -> q, s -> r, h -> r"), "could avoid the stage 't'; every way from 's'"},
      {wide_graph("x", "g -> s -> t -> q, h -> g, t -> r"), "the edge h -> g is not allowed"},
      {wide_graph("x", "g -> s -> q, h -> r, h -> t"), "g:6: the node 't' needs an edge to a router"},
  });
}

TEST_CASE("a registered kind's own key hides a built-in one") {
  const auto spec = must(spec_of(wide_graph("x", "g -> s -> q, h -> t -> r")));
  CHECK(spec.nodes(2).stage().at("drain_timeout") == "never");
  CHECK(spec.nodes(2).drain_timeout_ms() == 300'000);
  CHECK(spec.nodes(2).heartbeat_timeout_ms() == 1000);
  CHECK(spec.nodes(3).replicas() == 0);
}

}  // namespace dynamo::test
