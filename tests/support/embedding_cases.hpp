/// What sentence-transformers makes of some texts, from scripts/expected/embeddings.py.
#pragma once

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

#include "base/json.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

inline const json& expected_embeddings() {
  static const auto expected = must(read_json_object(source_path("tests/data/embeddings.json")));
  return expected;
}

/// Their model's folder in the Hugging Face cache. Skips and returns nothing if it is absent.
inline std::optional<std::filesystem::path> real_embedding_model() {
  const auto variable = [](const char* name, const std::filesystem::path& fallback) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0' ? std::filesystem::path{value} : fallback;
  };
  const auto cache = variable("XDG_CACHE_HOME", variable("HOME", "/") / ".cache");
  const auto hub = variable("HF_HUB_CACHE", variable("HF_HOME", cache / "huggingface") / "hub");
  const auto repository = hub / "models--sentence-transformers--all-MiniLM-L6-v2";
  std::string commit;
  std::ifstream{repository / "refs/main"} >> commit;
  auto folder = repository / "snapshots" / commit;
  if (std::filesystem::exists(folder / "model.safetensors"))
    return folder;
  skip("all-MiniLM-L6-v2 is not in " + hub.string());
  return std::nullopt;
}

}  // namespace dynamo::test
