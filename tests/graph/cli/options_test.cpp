#include "graph/cli/options.hpp"

#include "graph/file/validate.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

using words = std::vector<std::string>;

std::string disaggregated() {
  return source_path("configs/disaggregated.yaml");
}

absl::StatusOr<pb::GraphSpec> spec_for(const words& line) {
  DYNAMO_ASSIGN_OR_RETURN(const auto call, cli::parse_command_line(line));
  DYNAMO_ASSIGN_OR_RETURN(const auto graph, graph_file::validate(call.graph));
  return graph.spec();
}

}  // namespace

TEST_CASE("flags override the graph file, before or after it") {
  const auto spec = must(spec_for({"--set", "decode.replicas=3", "--http-port", "1", disaggregated(), "--model=a/b",
                                   "--set=gateway.served_name=[x.y=z, w]", "--http-host", "::1", "--http-port", "0",
                                   "--set", "decode.replicas=4", "--set", "gateway.port=2"}));
  CHECK(spec.models(0).source() == "a/b");
  CHECK(spec.nodes(0).gateway().served_name() == "[x.y=z, w]");
  CHECK(spec.nodes(0).gateway().host() == "::1");
  CHECK(spec.nodes(0).gateway().port() == 0);
  CHECK(spec.nodes(3).replicas() == 4);
}

TEST_CASE("the shorthand makes a graph whose nodes are named after their kind") {
  const auto echo = must(spec_for({"out=echo", "--set", "decode.replicas=2"}));
  CHECK(echo.nodes(0).gateway().http());
  CHECK(echo.nodes(2).worker().engine() == pb::ECHO);
  CHECK(echo.nodes(2).replicas() == 2);

  const auto native = must(spec_for({"a/b", "in=text"}));
  CHECK(native.models(0).source() == "a/b");
  CHECK_FALSE(native.nodes(0).gateway().http());
  CHECK(native.nodes(2).worker().engine() == pb::NATIVE);
}

TEST_CASE("an input goes with a graph file") {
  const words line{disaggregated(), "--max-tokens", "5", "in=batch:a=b.jsonl", "--temperature=0.5", "--output", "o"};
  const auto call = must(cli::parse_command_line(line));
  CHECK(call.what == cli::command::batch);
  CHECK(call.batch_input == "a=b.jsonl");
  CHECK(call.batch_output == "o");
  CHECK(call.sampling.max_tokens == 5);
  CHECK(call.sampling.temperature == 0.5);
  CHECK(must(spec_for(line)).nodes_size() == 4);
}

TEST_CASE("check takes the same overrides") {
  const words line{"--set", "prefill.replicas=5", "check", "--json", disaggregated(), "--set", "decode.replicas=7"};
  const auto call = must(cli::parse_command_line(line));
  CHECK(call.what == cli::command::check);
  CHECK(call.format == cli::report_format::json);
  CHECK(must(spec_for(line)).nodes(2).replicas() == 5);
  CHECK(must(spec_for(line)).nodes(3).replicas() == 7);
}

TEST_CASE("the flags for HTTP go to the first gateway of this host, also when the file is read again") {
  const scratch_folder folder;
  const auto write = [&](std::string_view worker) {
    return folder.write("graph.yaml", fmt::format(R"(version: 1
nodes:
  east: {{kind: gateway, port: 1}}
  west: {{kind: gateway, port: 2}}
  router: {{kind: router}}
  {0}: {{kind: decode, engine: echo}}
edges: [east -> router, west -> router -> {0}]
)",
                                                  worker));
  };
  const auto call = must(cli::parse_command_line(words{write("decode"), "--only", "decode,west", "--only=router",
                                                       "--http-port", "3", "--discovery", "etcd://a", "--advertise",
                                                       "b", "--certs", "certs", "--insecure-plaintext"}));
  CHECK(call.cluster.only == words{"decode", "west", "router"});
  CHECK(call.cluster.discovery == "etcd://a");
  CHECK(call.cluster.advertise == "b");
  CHECK(call.cluster.certificates == "certs");
  CHECK(call.cluster.insecure);
  for (const auto& graph : {call.graph, must(call.read_again())}) {
    CHECK(graph.nodes[0].find("port")->text == "1");
    CHECK(graph.nodes[1].find("port")->text == "3");
  }
  write("renamed");
  CHECK(fails_with(call.read_again().status(), "--only: unknown node 'decode'"));
  CHECK_FALSE(must(cli::parse_command_line(words{"out=echo"})).read_again);
}

TEST_CASE("bad usage gets its cause") {
  const auto file = disaggregated();
  const std::vector<std::pair<words, std::string>> cases{
      {{}, "expected a graph file"},
      {{"check"}, "expected a graph file"},
      {{"none.yaml"}, "cannot read none.yaml"},
      {{"a/b"}, "put out=native before it"},
      {{"chekc", file}, "did you mean 'check'?"},
      {{file, "--only", "router,decoder"}, "--only: unknown node 'decoder'; did you mean 'decode'?"},
      {{file, "--only", "decode,"}, "--only: unknown node ''"},
      {{file, "--only", "decode", "in=text"}, "in=text needs a gateway on this host"},
      {{file, "--certs", ""}, "the value of --certs is empty"},
      {{"check", file, "--only", "decode"}, "--only does not go with 'dynamo-run check'"},
      {{"certs"}, "takes one folder"},
      {{"certs", "a", "b"}, "takes one folder"},
      {{"cert", "a"}, "did you mean 'certs'?"},
      {{file, "--http-prot=1"}, "unknown option '--http-prot'; did you mean '--http-port'?"},
      {{file, "--dot"}, "goes after 'dynamo-run check'"},
      {{"check", file, "--dto"}, "did you mean '--dot'?"},
      {{"check", file, "--dot", "--json"}, "excludes"},
      {{file, "--model"}, "--model"},
      {{file, "a/b"}, "--model replaces a graph's model"},
      {{file, "decode.replicas=2"}, "--set NODE.KEY=VALUE"},
      {{file, "out=echo"}, "out= makes its own graph"},
      {{file, "--set", "replicas=2.5"}, "--set takes NODE.KEY=VALUE"},
      {{file, "--set", "decoder.replicas=2"}, "--set decoder.replicas: unknown node 'decoder'; did you mean 'decode'?"},
      {{file, "--set", "decode.replica=2"}, "--set decode.replica: unknown key 'replica'"},
      {{file, "--set", "prefill.block_size=8"}, "--set prefill.block_size: 'prefill' has block_size 8"},
      {{file, "--http-port", "-1"}, "--http-port: port must be a whole number"},
      {{file, "--max-tokens", "5"}, "over HTTP each request sets its own"},
      {{file, "in=text", "--max-tokens", "0"}, "--max-tokens must be a whole number from 1"},
      {{file, "in=text", "--temperature", "nan"}, "from 0 to 2"},
      {{file, "in=text", "--output", "o"}, "in=batch"},
      {{"in=txt", "out=echo"}, "unknown input 'txt'; did you mean 'text'?"},
      {{"in=batch:", "out=echo"}, "did you mean 'batch:FILE'?"},
      {{"out=vllm"}, "needs either the urls of running servers or a command"},
      {{"in=text"}, "needs a model"},
      {{"in=text", "a", "--model", "b"}, "named twice"},
  };
  for (const auto& [line, error] : cases)
    CHECK(fails_with(spec_for(line).status(), error));
}

}  // namespace dynamo::test
