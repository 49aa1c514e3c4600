#include "graph/cli/report.hpp"

#include <array>
#include <cstdio>

#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("the summary joins edges into chains and shows the keys that were set") {
  auto written = must(graph_file::load_description(source_path("configs/disaggregated.yaml")));
  written.chains.push_back({"router -> decode"});
  CHECK(cli::graph_as_text(must(graph_file::validate(written))) == R"(Model: HuggingFaceTB/SmolLM2-135M-Instruct
Nodes:
  gateway  gateway, 1 thread, port 8000
  router   router, 1 thread
  prefill  prefill, 1 process
  decode   decode, 2 processes, kv_cache 512MiB
Edges:
  gateway -> router -> prefill -> decode
  router -> decode
)");
}

TEST_CASE("the reports show the tiers, with their folder in full") {
  auto written = must(graph_file::load_description(source_path("configs/aggregated.yaml")));
  REQUIRE(written.set("decode", {.key = "disk_cache", .text = "1GiB"}).ok());
  REQUIRE(written.set("decode", {.key = "disk_cache_dir", .text = "kv", .folder = "/graphs"}).ok());
  const auto graph = must(graph_file::validate(written));
  CHECK(cli::graph_as_text(graph).find("disk_cache 1GiB, disk_cache_dir /graphs/kv\n") != std::string::npos);
  CHECK(cli::graph_as_json(graph).find(R"("pin_quota":"auto","eviction":"reuse")") != std::string::npos);
}

TEST_CASE("the reports say which workers serve which model") {
  const auto written = must(graph_file::load_description(source_path("configs/two-models.yaml")));
  const auto graph = must(graph_file::validate(written));
  const auto text = cli::graph_as_text(graph);
  CHECK(text.starts_with("Model: HuggingFaceTB/SmolLM2-135M-Instruct, served as small\nModel: none, served as echo\n"));
  CHECK(text.find("mirror   decode, 1 thread, engine echo, served_name echo\n") != std::string::npos);
  CHECK(cli::graph_as_json(graph).find(R"({"name":"echo","source":null}])") != std::string::npos);
}

TEST_CASE("a shell passes the curl line's arguments on unchanged") {
  const auto script =
      R"(curl() { printf '%s\n' "$1" "$5"; }; )" + cli::curl_line("http://[::1]:80", R"(it's "$HOME")", true);
  auto* shell = ::popen(script.c_str(), "r");
  REQUIRE(shell != nullptr);
  std::array<char, 256> buffer{};
  const std::string seen{buffer.data(), std::fread(buffer.data(), 1, buffer.size(), shell)};
  CHECK(::pclose(shell) == 0);
  CHECK(seen == R"(http://[::1]:80/v1/chat/completions
{"model":"it's \"$HOME\"","messages":[{"role":"user","content":"Hello"}],"max_tokens":64}
)");
}

}  // namespace dynamo::test
