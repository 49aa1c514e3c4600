#include "support/environment.hpp"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

namespace dynamo::test {
namespace {

namespace fs = std::filesystem;

fs::path from_environment(const char* name, const fs::path& fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? fs::path{value} : fallback;
}

std::optional<fs::path> present(const fs::path& path) {
  if (fs::exists(path))
    return path;
  skip(path.string() + " is absent");
  return std::nullopt;
}

}  // namespace

void skip(std::string_view reason) {
  if (from_environment("DYNAMO_TEST_STRICT", "0") == "1")
    FAIL("this test may not be skipped here: " << reason);
  fmt::print(stderr, "SKIPPED: {}\n", reason);
}

fs::path source_path(std::string_view relative) {
  return fs::path{DYNAMO_SOURCE_DIR} / relative;
}

std::optional<fs::path> shared_path(std::string_view relative) {
  return present(from_environment("DYNAMO_SHARED", source_path("../shared")) / relative);
}

std::optional<fs::path> real_model() {
  const auto cache = from_environment("XDG_CACHE_HOME", from_environment("HOME", "/") / ".cache");
  const auto hub = from_environment("HF_HUB_CACHE", from_environment("HF_HOME", cache / "huggingface") / "hub");
  const auto repository = hub / "models--HuggingFaceTB--SmolLM2-135M-Instruct";
  std::string commit;
  std::ifstream{repository / "refs/main"} >> commit;
  const auto weights = present(repository / "snapshots" / commit / "model.safetensors");
  return weights ? std::optional{weights->parent_path()} : std::nullopt;
}

scratch_folder::scratch_folder() {
  auto pattern = (fs::temp_directory_path() / "dynamo-test-XXXXXX").string();
  REQUIRE(::mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

scratch_folder::~scratch_folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path scratch_folder::write(std::string_view name, std::string_view content) const {
  auto file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream{file, std::ios::binary} << content;
  return file;
}

bool fails_with(const absl::Status& status, std::string_view text) {
  if (!status.ok() && message_of(status).find(text) != std::string::npos)
    return true;
  MESSAGE("the status is " << status.ToString());
  return false;
}

}  // namespace dynamo::test
