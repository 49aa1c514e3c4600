#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <optional>
#include <ostream>
#include <string_view>

#include "base/status.hpp"

namespace dynamo::test {

/// Prints "SKIPPED: reason". With DYNAMO_TEST_STRICT=1, as in CI, it fails the test instead.
void skip(std::string_view reason);

/// A path in the repository.
std::filesystem::path source_path(std::string_view relative);

/// A path under DYNAMO_SHARED (default ../shared). Skips and returns nothing if it is absent.
std::optional<std::filesystem::path> shared_path(std::string_view relative);

/// SmolLM2-135M-Instruct's folder in the Hugging Face cache. Skips and returns nothing if it is absent.
std::optional<std::filesystem::path> real_model();

/// A fresh folder, removed with this object.
class scratch_folder {
public:
  scratch_folder();
  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path write(std::string_view name, std::string_view content) const;

private:
  std::filesystem::path path_;
};

/// The value, or the end of the test with the error's message.
template <class T>
T must(absl::StatusOr<T> result) {
  REQUIRE_MESSAGE(result.ok(), message_of(result.status()));
  return *std::move(result);
}

/// Whether `status` is an error whose message holds `text`. Reports the message if not.
bool fails_with(const absl::Status& status, std::string_view text);

}  // namespace dynamo::test
