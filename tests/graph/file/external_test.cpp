#include "graph/file/sample.hpp"

namespace dynamo::test {
namespace {

std::string fronting(const std::string& keys) {
  return with_keys("decode", keys, edited("  prefill: { kind: prefill }\n", "", edited("prefill -> ", "")));
}

}  // namespace

TEST_CASE("urls are read as people write them, and set the number of replicas") {
  const auto node = must(spec_of(fronting("engine: vllm, urls: ['a:1/v1/', 'https://[::1]:2']"))).nodes(2);
  CHECK(node.replicas() == 2);
  CHECK(node.worker().external().urls(0) == "http://a:1");
  CHECK(node.worker().external().urls(1) == "https://[::1]:2");
}

TEST_CASE("JSON in a command is no placeholder") {
  CHECK(spec_of(fronting(R"(engine: vllm, command: [serve, '{"a": "{port}", "prot": {}}'])")).ok());
}

TEST_CASE("keys of external engines that cannot work are refused") {
  check_errors({
      {fronting("engine: vllm"), "needs either the urls of running servers or a command"},
      {fronting("engine: vllm, urls: a, command: 'x {port}'"), "not both"},
      {fronting("engine: vllm, urls: 'http://me:secret@a'"), "urls take no user or password"},
      {fronting("engine: vllm, urls: 'ftp://a'"), "urls must be such as"},
      {fronting("engine: vllm, urls: [a, a/]"), "twice"},
      {fronting("engine: vllm, urls: a, replicas: 2"), "there are only 1 urls"},
      {fronting("engine: vllm, urls: [a, b], kv_events: 'tcp://a:1'"), "one endpoint for each"},
      {fronting("engine: vllm, urls: a, kv_events: 'tcp://*:1'"), "must be where to connect"},
      {fronting("engine: vllm, urls: a, kv_cache: 1GiB"), "kv_cache"},
      {fronting("engine: vllm, command: serve"), "must give the engine its port"},
      {fronting("engine: vllm, command: 'serve {port} {modle}'"), "did you mean {model}"},
      {fronting("engine: vllm, command: 'A=1 serve {port}'"), "env NAME=VALUE"},
      {fronting("engine: vllm, command: 'serve {port} | tee'"), "takes a shell"},
      {fronting("engine: vllm, command: 'serve {port}', hosts: 2, tensor_parallel: 2"), "{host_rank}"},
      {fronting("engine: llamacpp, command: 'serve {port} {events_port}'"), "of vllm and sglang"},
      {with_engine("llamacpp, urls: a"), "cannot hand KV to another server"},
      {with_engine("sglang, urls: a") + "  - router -> decode\n", "no edge may lead around"},
      {"topology: rack\n" + fronting("topology: zone"), "wider than the graph's topology"},
      {fronting("topology: host, hosts: 2, tensor_parallel: 2"), "cannot be packed into one host"},
  });
}

}  // namespace dynamo::test
