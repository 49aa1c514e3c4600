#include "graph/file/validate.hpp"

#include <absl/strings/ascii.h>

#include <cstdlib>
#include <random>

#include "actors/gateway/frontend/image_prompt.hpp"
#include "base/files.hpp"
#include "sample.hpp"

namespace dynamo::test {

namespace fs = std::filesystem;

TEST_CASE("every default is filled in") {
  const auto spec = must(spec_of(sample));
  CHECK(spec.models(0).source() == "org/name");
  REQUIRE(spec.nodes_size() == 4);
  for (const auto& node : spec.nodes()) {
    CHECK(node.replicas() == 1);
    CHECK(node.placement() == pb::THREAD);
  }
  const auto& gateway = spec.nodes(0).gateway();
  CHECK(gateway.http());
  CHECK(gateway.host() == "127.0.0.1");
  CHECK(gateway.port() == 8000);
  CHECK(gateway.served_name() == "org/name");
  CHECK(gateway.chat_template().empty());
  CHECK(gateway.max_body_bytes() == 45 << 20);
  CHECK(gateway.max_json_depth() == 64);
  CHECK(gateway.max_choices() == 128);
  CHECK(gateway.max_sequences() == 4096);
  CHECK(gateway.idle_timeout_ms() == 60'000);
  CHECK(gateway.drain_timeout_ms() == 5000);
  CHECK(gateway.admin_key_env() == "DYNAMO_ADMIN_KEY");
  CHECK(gateway.overload_status() == 429);
  CHECK(gateway.max_attempts() == 3);
  CHECK(gateway.failover_timeout_ms() == 60'000);
  CHECK(spec.nodes(0).heartbeat_timeout_ms() == 0);
  for (const int node : {1, 2, 3}) {
    CHECK(spec.nodes(node).heartbeat_timeout_ms() == 3000);
    CHECK(spec.nodes(node).restart_backoff_ms() == 100);
    CHECK(spec.nodes(node).drain_timeout_ms() == 300'000);
    CHECK(spec.nodes(node).start_timeout_ms() == 1'800'000);
  }
  const auto& router = spec.nodes(1).router();
  CHECK(router.policy() == "cost");
  CHECK(router.overlap_weight() == 1);
  CHECK(router.temperature() == 0);
  CHECK(router.max_queue() == 4096);
  CHECK(router.queue_timeout_ms() == 600'000);
  CHECK(spec.nodes(2).role() == pb::PREFILL);
  const auto& worker = spec.nodes(3).worker();
  CHECK(worker.engine() == pb::NATIVE);
  CHECK(worker.kv_cache_bytes() == 512 << 20);
  CHECK(worker.kv_dtype() == "f16");
  CHECK(worker.block_size() == 16);
  CHECK(worker.prefill_chunk() == 0);
  CHECK(worker.max_batch() == 64);
  CHECK(worker.threads() == 0);
  CHECK(worker.kv_lease_ms() == 10'000);
  CHECK(worker.step_timeout_ms() == 60'000);
  CHECK(worker.sim().step_ms() == 5);
  CHECK(worker.sim().prefill_rate() == 20'000);
  CHECK(worker.sim().decode_rate() == 10'000);
  CHECK(worker.sim().transfer_rate() == 16ULL << 30U);
  REQUIRE(spec.edges_size() == 3);
  CHECK(spec.edges(2).from() == "prefill");
  CHECK(spec.edges(2).to() == "decode");
}

TEST_CASE("values are read in their units") {
  const auto spec = must(spec_of(with_keys(
      "gateway", "host: '[::1]', port: '0', http: False, max_body: 2 MB, idle_timeout: 1.5m, drain_timeout: 0s",
      with_keys("decode", "kv_cache: 1.5GiB, kv_lease: 750ms, threads: 3, prefill_chunk: 32, placement: process"))));
  const auto& gateway = spec.nodes(0).gateway();
  CHECK(gateway.host() == "::1");
  CHECK(gateway.port() == 0);
  CHECK_FALSE(gateway.http());
  CHECK(gateway.max_body_bytes() == 2'000'000);
  CHECK(gateway.idle_timeout_ms() == 90'000);
  CHECK(gateway.drain_timeout_ms() == 0);
  CHECK(spec.nodes(3).placement() == pb::PROCESS);
  const auto& worker = spec.nodes(3).worker();
  CHECK(worker.kv_cache_bytes() == 3U << 29U);
  CHECK(worker.kv_lease_ms() == 750);
  CHECK(worker.threads() == 3);
  CHECK(worker.prefill_chunk() == 32);
}

TEST_CASE("some keys go only with one policy or engine") {
  const auto tuned = must(spec_of(with_keys("router", "temperature: 1e-1, overlap_weight: 2.5, policy: dynamo")));
  CHECK(tuned.nodes(1).router().overlap_weight() == 2.5);
  CHECK(tuned.nodes(1).router().temperature() == 0.1);
  const auto sim = must(spec_of(with_keys("decode", "sim_step: 0s, sim_transfer_rate: 1GB", with_engine("sim"))));
  CHECK(sim.nodes(3).worker().engine() == pb::SIM);
  CHECK(sim.nodes(3).worker().sim().step_ms() == 0);
  CHECK(sim.nodes(3).worker().sim().transfer_rate() == 1'000'000'000);
  check_errors({
      {with_keys("router", "temperature: 0"),
       "g:5: temperature works only with 'policy: dynamo', and the policy of 'router' is cost"},
      {with_keys("decode", "sim_step: 1ms"), "g:7: sim_step works only with 'engine: sim'"},
  });
  for (const std::string bad : {"-1", "-0", "nan", "inf", "1e999", "1x", "''"})
    check_errors(
        {{with_keys("router", "policy: dynamo, overlap_weight: " + bad), "must be a number from 0 to 1000000"}});
}

TEST_CASE("by default there are no tiers, and snapshots and peers are used") {
  const auto spec = must(spec_of(sample));
  CHECK(spec.nodes(0).gateway().max_pin_ttl_ms() == 3'600'000);
  for (const auto& node : spec.nodes()) {
    CHECK(node.snapshot() == (node.role() != pb::ROUTER));
    CHECK(node.snapshot_dir().empty());
  }
  const auto& worker = spec.nodes(3).worker();
  CHECK(worker.tiers().host_bytes() + worker.tiers().disk_bytes() + worker.tiers().object_bytes() == 0);
  CHECK(worker.tiers().object_region() == "us-east-1");
  CHECK_FALSE(worker.tiers().has_pin_bytes());
  CHECK(worker.eviction() == pb::REUSE);
  CHECK(worker.peer_pull());
  CHECK(worker.peer_weights());
}

TEST_CASE("the keys of the cache reach the spec") {
  const auto spec = must(spec_of(with_keys(
      "decode",
      "host_cache: 1GiB, disk_cache: 2GiB, disk_cache_dir: /kv, object_cache: 3TB, object_cache_region: eu-west-2, "
      "object_cache_url: 'https://[::1]:9000/kv/a/b', pin_quota: 0, eviction: lru, peer_pull: false, snapshot: false",
      with_keys("prefill", "pin_quota: 1MiB, peer_weights: false", with_keys("gateway", "max_pin_ttl: 5m")))));
  CHECK(spec.nodes(0).gateway().max_pin_ttl_ms() == 300'000);
  CHECK(spec.nodes(2).worker().tiers().pin_bytes() == 1 << 20);
  CHECK_FALSE(spec.nodes(2).worker().peer_weights());
  CHECK_FALSE(spec.nodes(3).snapshot());
  const auto& worker = spec.nodes(3).worker();
  CHECK(worker.tiers().host_bytes() == 1U << 30U);
  CHECK(worker.tiers().disk_bytes() == 2U << 30U);
  CHECK(worker.tiers().disk_dir() == "/kv");
  CHECK(worker.tiers().object_bytes() == 3'000'000'000'000);
  CHECK(worker.tiers().object_url() == "https://[::1]:9000/kv/a/b");
  CHECK(worker.tiers().object_region() == "eu-west-2");
  CHECK(worker.tiers().has_pin_bytes());
  CHECK(worker.eviction() == pb::LRU);
  CHECK_FALSE(worker.peer_pull());
}

TEST_CASE("a tier with a size needs a place, unless it is simulated") {
  must(spec_of(with_keys("decode", "disk_cache: 0, disk_cache_dir: kv, object_cache_url: 'http://h/kv'")));
  must(spec_of(with_keys("decode", "disk_cache: 1GiB, object_cache: 1GiB", with_engine("sim"))));
  const auto with_url = [](const std::string& url) { return with_keys("decode", "object_cache_url: '" + url + "'"); };
  check_errors({
      {with_keys("decode", "host_cache: 1GiB, pin_quota: 2GiB"),
       "g:7: a pin_quota of 2GiB is more than the host_cache"},
      {with_keys("decode", "quantize: int8, device: cuda"), "g:7: 'quantize: int8' works only on the CPU"},
      {with_keys("decode", "kv_dtype: int8, device: 'cuda:1'"), "g:7: 'kv_dtype: int8' works only on the CPU"},
      {with_keys("decode", "kv_cache_dtype: int8"), "did you mean 'kv_dtype'?"},
      {with_keys("decode", "disk_cache: 1GiB"), "g:7: disk_cache needs disk_cache_dir"},
      {with_keys("prefill", "object_cache: 1GiB"), "g:6: object_cache needs object_cache_url"},
      {with_keys("decode", "host_cache: 1"), "g:7: host_cache needs a unit after '1'"},
      {with_keys("decode", "eviction: lfu"), "unknown eviction 'lfu'"},
      {with_keys("decode", "object_cache_region: 'a:b'"), "must be the name of a region"},
      {with_keys("router", "snapshot: false"), "a key of a gateway, encode, prefill or decode node, not of a router"},
      {with_url("s3://kv"), "g:7: object_cache_url must have the form http(s)://HOST"},
      {with_url("http:///kv"), "no valid host and port"},
      {with_url("http://h:65536/kv"), "no valid host and port"},
      {with_url("http://h/"), "needs a bucket"},
      {with_url("http://h/kv/../other"), "must be names of ASCII letters"},
      {with_url("http://h/kv/a b"), "must be names of ASCII letters"},
  });
  for (const std::string url : {"http://me:hunter2@h/kv", "http://me:hunter2/@h/kv", "http://h/kv?key=hunter2"}) {
    const auto refusal = spec_of(with_url(url)).status();
    CHECK(fails_with(refusal, "credentials come from AWS_ACCESS_KEY_ID"));
    CHECK(message_of(refusal).find("hunter2") == std::string::npos);
  }
}

TEST_CASE("folders that are yet to be made are relative to the file") {
  const auto folder_of = [](const std::string& text, const fs::path& beside) {
    const auto keys = fmt::format("snapshot_dir: '{0}', disk_cache_dir: '{0}'", text);
    const auto node = must(spec_of(with_keys("decode", keys), beside)).nodes(3);
    CHECK(node.snapshot_dir() == node.worker().tiers().disk_dir());
    return node.snapshot_dir();
  };
  CHECK(folder_of("../kv/", "/graphs/mine") == "/graphs/kv");
  CHECK(folder_of("/kv", "/graphs") == "/kv");
  CHECK(folder_of("kv", {}) == fs::current_path() / "kv");
  if (const char* home = std::getenv("HOME"))
    CHECK(folder_of("~/kv", "/graphs") == fs::path{home} / "kv");
}

TEST_CASE("the shipped graphs are valid") {
  int count = 0;
  for (const auto& file : fs::directory_iterator{source_path("configs")}) {
    must(spec_of(graph_file::load_description(file.path())));
    ++count;
  }
  CHECK(count >= 5);
}

TEST_CASE("the keys for images have the defaults of a gateway that was given none") {
  const auto images_with = [](const std::string& keys) {
    return must(spec_of(with_keys("gateway", keys))).nodes(0).gateway().images();
  };
  CHECK(images_with("port: 1").SerializeAsString() == image_settings_of({}).SerializeAsString());
  for (const std::string hosts : {"[pictures, 10.0.0.0/8]", "'pictures,10.0.0.0/8'"}) {
    const auto images = images_with("image_background: '#0080fF', image_hosts: " + hosts);
    CHECK(images.background() == 0x0080FF);
    CHECK(std::ranges::equal(images.allowed_hosts(), std::vector<std::string>{"pictures", "10.0.0.0/8"}));
  }
  check_errors({
      {with_keys("gateway", "image_hosts: 10.0.0.0/33"), "g:4: image_hosts: '10.0.0.0/33' is not a host name"},
      {with_keys("gateway", "image_background: fff"), "image_background must be white, black or six hex digits"},
  });
}

TEST_CASE("the manual lists every key") {
  const auto manual = must(read_text_file(source_path("docs/graph-file.md"), 1 << 20));
  const auto yaml = with_keys("router", "policy: dynamo", with_engine("sim"));
  const auto graph = must(graph_file::validate(must(graph_file::parse_description(yaml, "g"))));
  for (const auto& node : graph.nodes) {
    for (const auto& key : node.keys)
      CHECK_MESSAGE(manual.find("| `" + key.name + "` |") != std::string::npos, key.name);
  }
}

TEST_CASE("a mistake in the file's outline gets its line") {
  check_errors({
      {"", "g:1: the file is empty"},
      {"hello", "g:1: a graph file is a map"},
      {std::string((1 << 20) + 1, '#'), "larger than the limit of 1MiB"},
      {edited("version: 1\n", ""), "g:1: the version is missing"},
      {edited("version: 1", "fleet: 1\nversion: 2"), "g:2: version 2 is newer"},
      {edited("version: 1", "version: one"), "g:1: version must be 1, not 'one'"},
      {edited("version:", "verison:"), "g:1: unknown key 'verison'; did you mean 'version'?"},
      {edited("edges:", "replicas: 2\nedges:"), "g:8: 'replicas' is a key of a node"},
      {edited("  decode:", "decode:"), "g:7: unknown key 'decode'; if it is a node, indent it"},
      {"version: 1\nnodes: [a]", "g:2: nodes must be a map"},
      {"version: 1\nnodes:", "g:2: the graph needs a node of kind gateway"},
      {edited("{ kind: router }", "router"), "g:5: the node 'router' must be a map"},
      {edited("  - gateway", "  gateway"), "g:8: edges must be a list"},
      {edited("  - gateway", "  - {from: a, to: b}\n  - gateway"), "g:9: an edge must be text"},
  });
}

TEST_CASE("a wrong name gets the nearest right one") {
  check_errors({
      {with_keys("decode", "replcas: 2"), "g:7: unknown key 'replcas' for a decode node; did you mean 'replicas'?"},
      {with_keys("decode", "kv_cache_size: 1GiB"), "did you mean 'kv_cache'?"},
      {with_keys("router", "zzz: 1"), "expected kind, model, replicas, placement, topology, "},
      {with_keys("decode", "stage_timeout: 1s"), "a key of a kind that a program registers, not of a decode node"},
      {with_keys("gateway", "restart_backoff: 1s"),
       "a key of a router, encode, prefill, decode, planner or diffusion node, not of a gateway"},
      {with_keys("router", "kv_cache: 1GiB"), "g:5: 'kv_cache' is a key of a prefill or decode node, not of a router"},
      {edited("kind: decode", "kind: Decoder"), "g:7: unknown kind 'Decoder'; did you mean 'decode'?"},
      {edited("kind: decode", "knid: decode"), "g:7: unknown key 'knid'; did you mean 'kind'?"},
      {edited("kind: router", ""), "g:5: the node 'router' needs a kind, such as 'kind: router'"},
      {edited("-> decode", "-> decdoe"), "g:9: unknown node 'decdoe'; did you mean 'decode'?"},
      {with_keys("decode", "placement: proces"), "g:7: unknown placement 'proces'; did you mean 'process'?"},
      {edited("  router:", "  a.b:"), "g:5: the name 'a.b' must start with a letter"},
      {edited("  router:", "  \"a\\e[2J\\u00a0\":"), "g:5: the name 'a\\u001b[2J\\u00a0' must"},
      {edited("  prefill:", "  router:"), "g:6: duplicate key 'router', first on line 5"},
  });
}

TEST_CASE("a wrong value gets what is allowed") {
  check_errors({
      {with_keys("decode", "replicas: 1025"), "g:7: replicas must be a whole number from 0 to 1024, not '1025'"},
      {with_keys("gateway", "replicas: 2"),
       "g:4: a gateway has exactly 1 replica; for more, add a second gateway node"},
      {with_keys("gateway", "replicas: 0"), "g:4: a gateway has exactly 1 replica"},
      {with_keys("gateway", "overload_status: 500"), "g:4: overload_status must be 429, 503 or 529, not '500'"},
      {with_keys("router", "heartbeat_timeout: 199ms"), "from 200ms to 24h"},
      {with_keys("decode", "replicas: -1"), "not '-1'"},
      {with_keys("decode", "replicas: 1.5"), "not '1.5'"},
      {with_keys("decode", "replicas: 4294967297"), "from 0 to 1024"},
      {with_keys("decode", "replicas: [2]"), "g:7: replicas takes a single value, not a list"},
      {with_keys("decode", "replicas: "), "g:7: replicas has no value"},
      {with_keys("decode", "block_size: 24"), "a power of two from 4 to 512"},
      {with_keys("decode", "threads: all"), "threads must be auto or a whole number"},
      {with_keys("decode", "kv_cache: 512"), "g:7: kv_cache needs a unit after '512': B, KiB, MiB"},
      {with_keys("decode", "kv_cache: 512mib"), "unknown unit 'mib'; did you mean 'MiB'?"},
      {with_keys("decode", "kv_cache: '1,5GiB'"), "must be a number and a unit, such as 512MiB"},
      {with_keys("decode", "kv_cache: -1GiB"), "must be a number and a unit"},
      {with_keys("decode", "kv_cache: 99999999999999999999999TiB"), "from 1KiB to 16TiB"},
      {with_keys("decode", "kv_lease: 10"), "kv_lease needs a unit after '10': ms, s, m or h"},
      {with_keys("gateway", "port: 65536"), "g:4: port must be a whole number from 0 to 65535"},
      {with_keys("gateway", "http: maybe"), "http must be true or false"},
      {with_keys("gateway", "host: 'localhost:80'"), "with no scheme or port"},
      {with_keys("gateway", "served_name: \"a\\nb\""), "no control characters, not 'a\\nb'"},
      {with_keys("gateway", "served_name: caf\xE9"), "g:4: the value of served_name is not UTF-8"},
      {with_keys("gateway", "chat_template: '{% if %}'"), "g:4: the chat template"},
      {with_keys("gateway", "chat_template: chatml"), "a Jinja template or the path of a .jinja file"},
      {with_keys("gateway", "chat_template: none.jinja"), "g:4: the template file 'none.jinja' does not exist"},
  });
  const auto secret = spec_of(with_keys("gateway", "admin_key_env: sk-secret")).status();
  CHECK(fails_with(secret, "name of an environment variable"));
  CHECK(message_of(secret).find("sk-secret") == std::string::npos);
}

TEST_CASE("features that this version lacks are refused by name") {
  check_errors({
      {with_keys("decode", "lora: [a, b]"), "LoRA (the key 'lora') is not supported"},
      {with_keys("decode", "pipeline_parallel: 2"), "pipeline parallelism"},
  });
}

TEST_CASE("edges must lead every request to a decode node") {
  const auto with_edge = [](const std::string& edge) { return sample + ("  - " + edge); };
  CHECK(must(spec_of(with_edge("router->decode"))).edges_size() == 4);
  check_errors({
      {with_edge("router -> prefill"), "g:10: duplicate edge router -> prefill, first at g:9"},
      {with_edge("router => decode"), "g:10: an edge must be names joined by arrows"},
      {with_edge("router ->"), "g:10: an edge must be names joined by arrows"},
      {with_edge("decode -> router"), "g:10: the edges form a cycle: router -> prefill -> decode -> router"},
      {with_edge("decode -> decode"), "cycle: decode -> decode"},
      {with_edge("gateway -> decode"), "g:10: the edge gateway -> decode is not allowed"},
      {edited("prefill -> decode", "decode -> prefill"), "a request ends at a decode node"},
      {edited("prefill -> decode", "decode"), "g:6: no edges lead from the gateway to the node 'prefill'"},
      {edited("prefill -> decode", "prefill\n  - router -> decode"),
       "g:6: the node 'prefill' needs an edge to a decode"},
      {edited("edges:", "  idle: { kind: gateway }\nedges:"), "g:8: the node 'idle' needs an edge to a router"},
      {edited("edges:", "  idle: { kind: router }\nedges:\n  - gateway -> idle"),
       "g:8: the node 'idle' needs an edge to a decode"},
      {edited("kind: decode", "kind: prefill"), "g:3: the graph needs a node of kind decode"},
      {with_keys("gateway", "placement: process"), "g:4: the gateway runs in the main process"},
  });
}

TEST_CASE("workers agree, and the error points at the key that was set") {
  check_errors({
      {with_keys("prefill", "block_size: 32"), "g:6: 'prefill' has block_size 32 but 'decode' has 16"},
      {with_keys("decode", "kv_dtype: f32"), "g:7: 'prefill' has kv_dtype f16 but 'decode' has f32"},
      {with_keys("decode", "engine: echo"), "all workers of a model need the same engine"},
      {with_keys("decode", "model: other"), "g:9: the edge prefill -> decode joins the models 'org/name' and 'other'"},
      {edited("model: org/name", ""), "g:6: the node 'prefill' needs a model"},
  });
  CHECK(must(spec_of(with_keys("prefill", "model: b", with_keys("decode", "model: b")))).models(0).source() == "b");
  const auto echoes = must(spec_of(graph_file::load_description(source_path("configs/echo.yaml"))));
  CHECK(echoes.models(0).source().empty());
  CHECK(echoes.nodes(0).gateway().served_name() == "echo");
}

TEST_CASE("paths are sought beside the file, then in the working directory") {
  const scratch_folder folder;
  const auto root = fs::canonical(folder.path());
  folder.write("graphs/tiny/config.json", "{}");
  folder.write("graphs/chat.jinja", "\xEF\xBB\xBF{{ messages }}");
  const auto yaml = with_keys("gateway", "chat_template: chat.jinja", edited("org/name", "./tiny"));
  const auto spec = must(spec_of(graph_file::load_description(folder.write("graphs/g.yaml", yaml))));
  CHECK(spec.models(0).source() == root / "graphs/tiny");
  CHECK(spec.nodes(0).gateway().served_name() == "./tiny");
  CHECK(spec.nodes(0).gateway().chat_template() == "{{ messages }}");

  const auto from_here = fs::relative(root / "graphs/tiny").string();
  CHECK(must(spec_of(edited("org/name", from_here), root / "absent")).models(0).source() == root / "graphs/tiny");
  if (const char* home = std::getenv("HOME"))
    CHECK(must(spec_of(edited("org/name", "~/no such model"), root)).models(0).source() ==
          std::string{home} + "/no such model");
}

TEST_CASE("a damaged file is valid or gets one printable line with its place") {
  const auto start = with_keys("decode", "kv_cache: 1GiB, <<: &a {threads: 2}, model: \"org/name\"");
  constexpr std::string_view alphabet =
      "{}[]:,-&*!|>'\"#%?\\ \t\r\n\x1b\xff"
      "a1";
  std::mt19937 random{7};
  for (int round = 0; round < 3000; ++round) {
    auto text = start;
    for (auto edits = 1 + random() % 4; edits > 0; --edits) {
      const auto at = random() % text.size();
      const auto removed = random() % 3;
      text.replace(at, removed, 1, alphabet[random() % alphabet.size()]);
    }
    const auto message = message_of(spec_of(text).status());
    CAPTURE(text);
    REQUIRE((message.empty() || (message.starts_with("g:") && absl::ascii_isdigit(message[2]))));
    REQUIRE(graph_file::printable(message) == message);
  }
}

}  // namespace dynamo::test
