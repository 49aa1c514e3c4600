/// The files of `in=batch`.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "graph/cli/answer.hpp"

namespace dynamo::cli {

struct batch_entry {
  std::string text;
  std::string source;  ///< The whole JSON object.
};

/// Checks every line. Errors start with "<file>:<line>: ".
absl::StatusOr<std::vector<batch_entry>> read_batch(const std::filesystem::path& file);

/// The entry with its result, as a line of the output.
std::string result_line(const batch_entry& entry, const answer& result);

/// `wanted`, or else output.jsonl beside the input. Fails if that is the input or cannot be written. Changes no file.
absl::StatusOr<std::filesystem::path> choose_output(const std::filesystem::path& input,
                                                    const std::optional<std::filesystem::path>& wanted);

/// Writes lines in the order of their indices, each as soon as those before it are there. Not thread-safe.
class batch_output {
public:
  /// An earlier file at `path` is renamed, as output.jsonl to output.1.jsonl. A link or a device is appended to.
  static absl::StatusOr<batch_output> create(const std::filesystem::path& path);

  absl::Status add(std::size_t index, std::string line);

  /// Where the earlier file went.
  const std::optional<std::filesystem::path>& earlier() const { return earlier_; }

private:
  std::filesystem::path path_;
  std::optional<std::filesystem::path> earlier_;
  unique_fd file_;
  std::size_t written_ = 0;
  std::map<std::size_t, std::string> waiting_;
};

}  // namespace dynamo::cli
