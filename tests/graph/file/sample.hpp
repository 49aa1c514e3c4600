/// A valid graph file, and ways to edit and check it.
#pragma once

#include <absl/strings/str_replace.h>

#include "graph/file/validate.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

inline constexpr auto sample = R"(version: 1
model: org/name
nodes:
  gateway: { kind: gateway }
  router: { kind: router }
  prefill: { kind: prefill }
  decode: { kind: decode }
edges:
  - gateway -> router -> prefill -> decode
)";

inline std::string edited(const std::string& from, const std::string& to, const std::string& text = sample) {
  REQUIRE(text.find(from) != std::string::npos);
  return absl::StrReplaceAll(text, {{from, to}});
}

inline std::string with_keys(const std::string& kind, const std::string& keys, const std::string& text = sample) {
  return edited("kind: " + kind, "kind: " + kind + ", " + keys, text);
}

inline std::string with_engine(const std::string& engine, const std::string& text = sample) {
  return with_keys("prefill", "engine: " + engine, with_keys("decode", "engine: " + engine, text));
}

inline absl::StatusOr<pb::GraphSpec> spec_of(const absl::StatusOr<graph_file::description>& written) {
  DYNAMO_RETURN_IF_ERROR(written.status());
  DYNAMO_ASSIGN_OR_RETURN(const auto graph, graph_file::validate(*written));
  return graph.spec();
}

inline absl::StatusOr<pb::GraphSpec> spec_of(const std::string& yaml, const std::filesystem::path& folder = {}) {
  return spec_of(graph_file::parse_description(yaml, "g", folder));
}

inline void check_errors(const std::vector<std::pair<std::string, std::string>>& cases) {
  for (const auto& [yaml, error] : cases)
    CHECK(fails_with(spec_of(yaml).status(), error));
}

}  // namespace dynamo::test
